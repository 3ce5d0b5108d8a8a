package fp8rt

import (
	"errors"
	"io"
	"testing"
)

func TestEventsOrderStreams(t *testing.T) {
	f := onDefaultDevice(t)
	first, second := must(f.NewStream())(t), must(f.NewStream())(t)
	start, end := must(f.NewEvent())(t), must(f.NewEvent())(t)
	x, y := f.floats(1, 2, 3, 4), f.zeros(1, 2)

	check(t, start.Record(first))
	check(t, Copy(Run{Stream: first}, x, y))
	check(t, end.Record(first))
	check(t, second.Wait(end))
	got := make([]float32, 2)
	check(t, Download(Run{Stream: second}, y, got))
	wantSlice(t, "the copy", got, 3, 4)
	check(t, end.Synchronize())
	if elapsed := must(end.Since(start))(t); elapsed <= 0 {
		t.Errorf("the end came %v after the start", elapsed)
	}
}

func TestGraphReplays(t *testing.T) {
	f := onDefaultDevice(t)
	stream := must(f.NewStream())(t)
	x, y := f.floats(1, 2, 3, 4), f.zeros(1, 2)
	borrowed := must(f.WrapStream(must(stream.Value())(t)))(t)
	graph := must(stream.Capture(func() error {
		done := make(chan error)
		go func() { done <- Copy(Run{Stream: borrowed}, x, y) }()
		return <-done
	}))(t)
	borrowed.Close()
	wantSlice(t, "y before a launch", f.values(y), 0, 0)

	check(t, Upload(Run{}, x, []float32{5, 6}))
	x.Close()
	check(t, graph.Launch(stream))
	check(t, stream.Synchronize())
	wantSlice(t, "y after it", f.values(y), 5, 6)
}

func TestANilStreamIsTheDefaultOne(t *testing.T) {
	f := onDefaultDevice(t)
	stream, done := must(f.NewStream())(t), must(f.NewEvent())(t)
	x, y := f.floats(1, 2, 3, 4), f.zeros(1, 2)
	graph := must(stream.Capture(func() error { return Copy(Run{Stream: stream}, x, y) }))(t)
	check(t, errors.Join(graph.Launch(nil), done.Record(nil), done.Synchronize()))
	wantSlice(t, "y", f.values(y), 3, 4)
	wantError(t, graph.Launch(new(Stream)), ErrInvalid, "the stream is nil or a zero value")
}

func TestGraphKeepsItsWorkspace(t *testing.T) {
	f := fixture{must(NewContext(&ContextOptions{CheckAddresses: true}))(t), t}
	// So large that freeing it unmaps it, which CheckAddresses can see.
	run := Run{Stream: must(f.NewStream())(t), Workspace: f.empty(Uint8, 1, 1<<26, BlockTensor)}
	x, y := f.floats(2, 3, 1, 2, 4, 0, -1, 2), f.zeros(2, 2)
	graph := must(run.Stream.Capture(func() error { return Linear{}.Forward(run, x, x, nil, y, Saved{}) }))(t)
	borrowed := must(f.WrapTensor(must(run.Workspace.Describe())(t)))(t)
	run.Workspace.Close()
	check(t, Linear{}.Forward(Run{Stream: run.Stream, Workspace: borrowed}, x, x, nil, f.zeros(2, 2), Saved{}))

	check(t, graph.Launch(run.Stream))
	check(t, run.Stream.Synchronize())
	wantNear(t, "y", f.values(y), []float32{21, 6, 6, 5})
}

func TestFailedCaptureIsAbandoned(t *testing.T) {
	f := onDefaultDevice(t)
	stream, x := must(f.NewStream())(t), f.zeros(1, 1)
	upload := func() error { return Upload(Run{Stream: stream}, x, []float32{1}) }

	wantError(t, errorOf(stream.Capture(upload)), ErrInvalid, "cannot capture")
	check(t, upload())
	wantEqual(t, "the panic", panicOf(func() { stream.Capture(func() error { panic(io.EOF) }) }), any(io.EOF))
	check(t, upload())

	standard := must(f.WrapStream(0))(t)
	wantError(t, errorOf(standard.Capture(upload)), ErrInvalid, "default stream")
	check(t, errors.Join(standard.Synchronize(), standard.Close()))
}

func panicOf(f func()) (value any) {
	defer func() { value = recover() }()
	f()
	return nil
}
