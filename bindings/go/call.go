package fp8rt

// #include <stdlib.h>
// #include <fp8rt.h>
import "C"

import (
	"fmt"
	"strings"
	"sync"
	"unsafe"
)

// records holds the structs that C reads and writes. Any call may log through Go, so cgo moves
// whatever C points at to the heap; reusing these saves that allocation. They are apart from
// their call because cgo forbids Go pointers in memory that C sees.
type records struct {
	failure C.fp8rt_error
	arguments
}

type arguments struct {
	run               C.fp8rt_run
	contextOptions    C.fp8rt_context_options
	contextInfo       C.fp8rt_context_info
	formats           C.fp8rt_formats
	tensorDesc        C.fp8rt_tensor_desc
	scalerDesc        C.fp8rt_scaler_desc
	quantizeOptions   C.fp8rt_quantize_options
	matmulOptions     C.fp8rt_matmul_options
	linearOptions     C.fp8rt_linear_options
	normOptions       C.fp8rt_norm_options
	activationOptions C.fp8rt_activation_options
	expertsOptions    C.fp8rt_experts_options
	expertsGradients  C.fp8rt_experts_gradients
	y, gradX, gradUp  C.fp8rt_output
	tuneOptions       C.fp8rt_tune_options
	tuneResult        C.fp8rt_tune_result
}

// A call translates the arguments of one exported function, and holds them until it ends. The
// first bad argument sets err, so a function translates them all and then checks once.
type call struct {
	*records
	function string
	err      error
	held     []*handle
	first    string           // the name of held[0]
	copies   []unsafe.Pointer // of arguments, in C's memory
	room     [20]*handle      // for held: only a large group needs more
}

var calls = sync.Pool{New: func() any {
	return &call{records: &records{failure: C.fp8rt_error{struct_size: C.sizeof_fp8rt_error}}}
}}

func begin(function string) *call {
	c := calls.Get().(*call)
	c.function, c.held = function, c.room[:0]
	return c
}

func (c *call) end() {
	for _, h := range c.held {
		h.release()
	}
	for _, copied := range c.copies {
		C.free(copied)
	}
	c.arguments = arguments{}
	*c = call{records: c.records}
	calls.Put(c)
}

// check returns the error for the status of a C function that was given c.failure.
func (c *call) check(status C.fp8rt_status) error {
	if status == C.FP8RT_OK {
		return nil
	}
	return &Error{Status: Status(c.failure.status), Message: C.GoString(&c.failure.message[0])}
}

// refuse records a broken rule, unless an earlier one is recorded. cause may be nil.
func (c *call) refuse(cause error, format string, args ...any) {
	if c.err == nil {
		c.err = &Error{ErrInvalid, "fp8rt." + c.function + ": " + fmt.Sprintf(format, args...), cause}
	}
}

// hold keeps h's object alive until the call ends, and returns it.
func (c *call) hold(name string, h *handle, how access) unsafe.Pointer {
	if h == nil {
		c.refuse(nil, "%s is nil or a zero value", name)
		return nil
	}
	switch err := h.acquire(how); err {
	case ErrClosed:
		c.refuse(err, "%s is closed", name)
		return nil
	case ErrBusy:
		c.refuse(err, "%s is in use by another call, and the two may not overlap", name)
		return nil
	}
	c.held = append(c.held, h)
	if len(c.held) == 1 {
		c.first = name
	} else if h.context() != c.held[0].context() {
		// C sees a stream or a workspace as a bare integer, and would hand it to the wrong device.
		c.refuse(nil, "%s belongs to another context than %s", name, c.first)
	}
	return h.pointer
}

// adopt makes the handle of a new object, in the context of the call's arguments.
func (c *call) adopt(pointer unsafe.Pointer, destroy func(unsafe.Pointer)) *handle {
	return newHandle(resource{pointer, destroy, c.held[0].context()})
}

// string copies s for the length of the call. The empty string is NULL, which means the default.
func (c *call) string(name, s string) *C.char {
	if s == "" {
		return nil
	}
	if at := strings.IndexByte(s, 0); at >= 0 {
		c.refuse(nil, "%s has a NUL at byte %d", name, at)
		return nil
	}
	copied := C.CString(s)
	c.copies = append(c.copies, unsafe.Pointer(copied))
	return copied
}

// optionalFloat copies a value for the length of the call.
func (c *call) optionalFloat(value *float32) *C.float {
	if value == nil {
		return nil
	}
	copied := (*C.float)(C.malloc(C.sizeof_float))
	*copied = C.float(*value)
	c.copies = append(c.copies, unsafe.Pointer(copied))
	return copied
}

func (c *call) int32(name string, value int) C.int32_t {
	if int(int32(value)) != value {
		c.refuse(nil, "%s is %d, which does not fit in 32 bits", name, value)
	}
	return C.int32_t(value)
}

// bytes returns the answer of a C function that takes (buffer, capacity, size).
func (c *call) bytes(fill func(*C.char, C.uint64_t, *C.uint64_t) C.fp8rt_status) ([]byte, error) {
	if c.err != nil {
		return nil, c.err
	}
	var buffer []byte
	for {
		var size C.uint64_t
		status := fill((*C.char)(unsafe.Pointer(unsafe.SliceData(buffer))), C.uint64_t(len(buffer)), &size)
		// The first round only learns the size, and a report can grow before the second.
		if int(size) > len(buffer) {
			buffer = make([]byte, size)
			continue
		}
		if err := c.check(status); err != nil {
			return nil, err
		}
		return buffer[:size], nil
	}
}

// text is bytes for an answer that ends in a NUL.
func (c *call) text(fill func(*C.char, C.uint64_t, *C.uint64_t) C.fp8rt_status) (string, error) {
	answer, err := c.bytes(fill)
	return strings.TrimSuffix(string(answer), "\x00"), err
}

func splitLines(text string, err error) ([]string, error) {
	if text == "" {
		return nil, err
	}
	return strings.Split(strings.TrimSuffix(text, "\n"), "\n"), nil
}

func cBool(set bool) C.int32_t {
	if set {
		return 1
	}
	return 0
}
