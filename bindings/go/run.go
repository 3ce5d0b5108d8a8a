package fp8rt

// #include <fp8rt.h>
import "C"

// A Run says where an operation runs. The zero Run is the default stream.
//
// On a GPU an operation is asynchronous on its stream, unless it says that it waits. On the CPU it
// has finished when it returns.
type Run struct {
	Stream *Stream
	// Workspace is a [Uint8] tensor of one row for temporaries, sized by [Plan.WorkspaceBytes].
	// Streams must not use one at the same time. Without it, the library takes its own scratch.
	// A graph that recorded it keeps it alive, and uses it at each launch.
	Workspace *Tensor
	// Plan, if set, checks and collects the operation, which does not run.
	Plan *Plan
}

func (c *call) setRun(run Run) {
	c.run.struct_size = C.sizeof_fp8rt_run
	c.run.stream = c.streamOrDefault(run.Stream)
	if run.Plan != nil {
		c.run.plan = c.plan(run.Plan)
	}
	if run.Workspace != nil {
		c.setWorkspace(run.Workspace)
	}
}

func (c *call) setWorkspace(workspace *Tensor) {
	d := c.describe(c.tensor("the workspace", workspace))
	if d.DType != Uint8 || d.Rows != 1 || (d.Cols > 1 && d.ColStride != 1) {
		c.refuse(nil, "the workspace is %dx%d %v with column stride %d, but must be one dense row of uint8",
			d.Rows, d.Cols, d.DType, d.ColStride)
	}
	if c.err == nil {
		c.run.workspace, c.run.workspace_bytes = C.uint64_t(d.Address), C.uint64_t(d.Cols)
	}
}
