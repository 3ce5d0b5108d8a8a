package fp8rt

import (
	"runtime"
	"sync/atomic"
	"unsafe"
)

// A resource is one object of the C library.
type resource struct {
	pointer unsafe.Pointer
	destroy func(unsafe.Pointer)
	// parent is the handle of the object's context, or nil in a context. Children count as its
	// users, because they can synchronize through it after it is closed.
	parent *handle
}

func (r resource) free() {
	r.destroy(r.pointer)
	if r.parent != nil {
		r.parent.release()
	}
}

// A handle counts the users of a resource, so that the last one frees it after a close.
//
// It is not a lock: one call may name a tensor twice, and a callback may close the plan that is
// calling it, and either would deadlock a sync.RWMutex.
type handle struct {
	resource
	state   atomic.Int64
	cleanup runtime.Cleanup
}

// The parts of a handle's state.
const (
	closed    = 1 << iota // set once
	exclusive             // the only user admits no other
	oneUser               // the remaining bits count users
)

// newHandle takes ownership of r. The caller must be a user of r's parent.
func newHandle(r resource) *handle {
	if r.parent != nil {
		r.parent.state.Add(oneUser) // Not acquire: a closed context's tensors still make views.
	}
	h := &handle{resource: r}
	h.cleanup = runtime.AddCleanup(h, resource.free, r)
	return h
}

// context identifies the context that h belongs to.
func (h *handle) context() *handle {
	if h.parent != nil {
		return h.parent
	}
	return h
}

// access says whether a user of a handle admits others.
type access int64

const (
	shared access = oneUser
	alone  access = oneUser | exclusive
)

// acquire adds a user, or returns ErrClosed or ErrBusy.
func (h *handle) acquire(how access) error {
	for {
		switch state := h.state.Load(); {
		case state&closed != 0:
			return ErrClosed
		case state&exclusive != 0, how == alone && state != 0:
			return ErrBusy
		case h.state.CompareAndSwap(state, state+int64(how)):
			return nil
		}
	}
}

func (h *handle) release() {
	// If the bit is set, the caller is the only user, and so the one that set it.
	user := oneUser | h.state.Load()&exclusive
	if h.state.Add(-user) == closed {
		h.finish()
	}
}

func (h *handle) close() error {
	if h == nil {
		return nil
	}
	// Not state.Or, which Go 1.24.0 miscompiles here on amd64.
	state := h.state.Load()
	for !h.state.CompareAndSwap(state, state|closed) {
		state = h.state.Load()
	}
	if state == 0 {
		h.finish()
	}
	return nil
}

func (h *handle) finish() {
	h.cleanup.Stop()
	h.free()
	runtime.KeepAlive(h) // Stop is only certain while h is reachable.
}
