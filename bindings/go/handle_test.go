package fp8rt

import (
	"errors"
	"io"
	"reflect"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"
	"unsafe"
)

func TestEveryMethodRefusesAnUnusableHandle(t *testing.T) {
	f := onDefaultDevice(t)
	stream := must(f.NewStream())(t)
	handles := []io.Closer{
		f.zeros(1, 1), f.scaler(ScalerDesc{Format: E5M2}), must(f.NewGroup())(t), must(f.NewEvent())(t),
		must(stream.Capture(func() error { return nil }))(t), must(f.NewPlan())(t), stream, f.Context,
	}
	for _, h := range handles {
		check(t, h.Close())
		value := reflect.ValueOf(h)
		callEveryMethod(t, value, ErrClosed, "is closed")
		callEveryMethod(t, reflect.Zero(value.Type()), ErrInvalid, "is nil or a zero value")
		callEveryMethod(t, reflect.New(value.Type().Elem()), ErrInvalid, "is nil or a zero value")
	}
}

func callEveryMethod(t *testing.T, receiver reflect.Value, target error, text string) {
	for i := range receiver.NumMethod() {
		method, name := receiver.Method(i), receiver.Type().Method(i).Name
		count := method.Type().NumIn()
		if method.Type().IsVariadic() {
			count--
		}
		args := make([]reflect.Value, count)
		for j := range args {
			args[j] = reflect.Zero(method.Type().In(j))
		}
		results := method.Call(args)
		err, _ := results[len(results)-1].Interface().(error)
		if name == "Close" {
			check(t, err)
		} else {
			wantError(t, err, target, text)
			wantError(t, err, ErrInvalid, receiver.Type().Elem().Name()+"."+name+": ")
		}
	}
}

func TestEveryFunctionRefusesAClosedTensor(t *testing.T) {
	f := onCPU(t)
	x, gone := f.zeros(1, 1), f.zeros(1, 1)
	copied := *gone
	copied.Close()
	for text, err := range map[string]error{
		"Upload: the tensor":   Upload(Run{}, gone, []float32{0}),
		"Download: the tensor": Download(Run{}, gone, []float32{0}),
		"Dequantize: x":        Dequantize(Run{}, gone, x),
		"Amax: out":            Amax(Run{}, x, BlockTensor, gone),
		"Copy: the workspace":  Copy(Run{Workspace: gone}, x, x),
		"Matmul: b":            Matmul(Run{}, x, gone, x, nil),
		"Forward: bias":        Linear{}.Forward(Run{}, x, x, gone, x, Saved{}),
		"Backward: out.Bias":   Linear{}.Backward(Run{}, x, Saved{}, Gradients{Bias: gone}),
		"SavedInput: weight":   errorOf(Linear{}.DescribeSavedInput(x, gone)),
	} {
		wantError(t, err, ErrClosed, text+" is closed")
	}
}

func TestChildrenOutliveTheirParents(t *testing.T) {
	f := onDefaultDevice(t)
	x, stream := f.floats(2, 2, 1, 2, 3, 4), must(f.NewStream())(t)
	row := must(x.Rows(1, 1))(t)
	f.Close()
	x.Close()
	wantSlice(t, "the view", f.values(row), 3, 4)
	check(t, stream.Synchronize())
}

func TestCloseRacesWithUse(t *testing.T) {
	f := onCPU(t)
	for range 50 {
		x := f.floats(1, 3, 1, 2, 3)
		var started, finished sync.WaitGroup
		for range 8 {
			started.Add(1)
			finished.Add(1)
			go func() {
				defer finished.Done()
				started.Done()
				got := make([]float32, 3)
				for range 20 {
					if err := Download(Run{}, x, got); errors.Is(err, ErrClosed) {
						break
					}
					wantSlice(t, "the download", got, 1, 2, 3)
					clear(got)
					runtime.Gosched()
				}
				x.Close()
			}()
		}
		started.Wait()
		x.Close()
		finished.Wait()
		wantEqual(t, "the state", x.tensor.state.Load(), closed)
	}
}

func TestTheLastUserFreesOnce(t *testing.T) {
	var freed []string
	named := func(name string, parent *handle) *handle {
		return newHandle(resource{destroy: func(unsafe.Pointer) { freed = append(freed, name) }, parent: parent})
	}
	parent := named("parent", nil)
	child := named("child", parent)
	check(t, child.acquire(shared))
	parent.close()
	child.close()
	child.close()
	wantSlice(t, "what is freed during a call", freed)
	child.release()
	child.close()
	wantSlice(t, "what is freed after it", freed, "child", "parent")
}

func TestExclusiveCallsDoNotOverlap(t *testing.T) {
	f := onCPU(t)
	x := must(f.WrapTensor(TensorDesc{DType: Float32, Rows: 1, Cols: 1}))(t)
	s := must(f.WrapScaler(ScalerDesc{Format: E5M2}, 0))(t)
	plan := must(f.NewPlan())(t)

	other := begin("another call")
	other.tensor("x", x)
	other.scaler("s", s)
	other.plan(plan)
	wantError(t, x.SetAddress(256, 0), ErrBusy, "the tensor is in use")
	wantError(t, s.SetAddress(256), ErrBusy, "the scaler is in use")
	wantError(t, plan.Prepare(), ErrBusy, "the plan is in use")
	other.end()

	check(t, errors.Join(x.SetAddress(256, 0), s.SetAddress(256), plan.Prepare()))
}

func TestForgottenHandlesAreFreed(t *testing.T) {
	f := onCPU(t)
	children := &f.context.state
	func() {
		defer debug.SetGCPercent(debug.SetGCPercent(-1))
		stream, _ := f.NewStream()
		workspace, _ := f.NewTensor(TensorDesc{DType: Uint8, Rows: 1, Cols: 64})
		s, _ := f.NewScaler(ScalerDesc{Scaling: Delayed, Format: E5M2})
		check(t, errorOf(stream.Capture(func() error { return s.Reset(Run{Stream: stream, Workspace: workspace}) })))
		wantEqual(t, "the number of children", children.Load()/oneUser, 4)
	}()
	for children.Load() != 0 { // A leak fails by the test's timeout.
		runtime.GC()
	}
}
