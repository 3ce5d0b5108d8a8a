package fp8rt

import (
	"slices"
	"sync"
	"sync/atomic"
)

// A graph in C keeps its tensors alive, but sees a workspace as a bare address. So each capture in
// progress keeps every workspace that its context uses meanwhile. That may be more than it needs,
// but events can draw any stream into a recording, and Go cannot see which.
var captures captureList

type captureList struct {
	active atomic.Int32 // len(all), which spares other calls the lock
	mutex  sync.Mutex
	all    []*workspaces
}

// workspaces are those that one graph keeps alive.
type workspaces struct {
	context *handle
	kept    []*handle
}

func (l *captureList) add(context *handle) *workspaces {
	w := &workspaces{context: context}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.all = append(l.all, w)
	l.active.Add(1)
	return w
}

func (l *captureList) remove(w *workspaces) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.all = slices.DeleteFunc(l.all, func(other *workspaces) bool { return other == w })
	l.active.Add(-1)
}

func (l *captureList) keep(workspace *handle) {
	if l.active.Load() == 0 {
		return
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, w := range l.all {
		if w.context == workspace.parent && !slices.Contains(w.kept, workspace) {
			workspace.retain()
			w.kept = append(w.kept, workspace)
		}
	}
}

func (w *workspaces) release() {
	for _, workspace := range w.kept {
		workspace.release()
	}
}
