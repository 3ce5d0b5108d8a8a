package fp8rt

// #include <fp8rt.h>
import "C"

import (
	"context"
	"time"
)

// TuneOptions are the optional arguments of [Plan.Tune].
type TuneOptions struct {
	Space Space
	// Progress is called after each step, and must not call this package. A panic in it stops the
	// search, and goes on from Tune.
	Progress func(TuneProgress)
}

// TuneProgress is one step of a search.
type TuneProgress struct {
	Done, Total int           // steps: compiles, then timings
	Config      string        // the candidate just timed or rejected; "" after a compile
	Failure     string        // why it was rejected, or ""
	Time        time.Duration // its time, or 0
}

// A TuneResult holds sums over a plan's tunable calls.
type TuneResult struct {
	DefaultTime time.Duration // of the heuristic's choice
	BestTime    time.Duration

	Timed    int
	Rejected int // failed to compile, to launch or to give the right answer

	// Dropped configurations are never compiled.
	DroppedKBlock       int // shorter than one matrix instruction
	DroppedTransfer     int // tiles that the copy engine cannot move
	DroppedSharedMemory int // more than a block may have
	DroppedRegisters    int // accumulators that would spill
	DroppedUnsuited     int // not for this shape, these scales or this output
}

// Tune times the configurations of the plan's calls on data of its own, and stores the winners
// for later calls, in other processes too. It waits for the device.
//
// Once ctx is done, the search stops after its current step and keeps its best so far. The result
// then comes with an error that matches both [ErrCanceled] and ctx.Err().
func (p *Plan) Tune(ctx context.Context, options *TuneOptions) (TuneResult, error) {
	if options == nil {
		options = &TuneOptions{}
	}
	c := begin("Plan.Tune")
	defer c.end()
	self := c.plan(p)
	if ctx == nil {
		c.refuse(nil, "ctx is nil")
	}
	if c.err != nil {
		return TuneResult{}, c.err
	}
	s := &search{ctx: ctx, progress: options.Progress}
	if ctx.Err() != nil {
		return TuneResult{}, s.canceled()
	}

	user := newUser(s)
	defer freeUser(user)
	c.tuneOptions = C.fp8rt_tune_options{
		struct_size:   C.sizeof_fp8rt_tune_options,
		space:         C.fp8rt_space(options.Space),
		progress:      tuneCallback,
		progress_user: user,
	}
	r := &c.tuneResult
	r.struct_size = C.sizeof_fp8rt_tune_result
	err := s.finish(c.check(C.fp8rt_plan_tune(self, &c.tuneOptions, r, &c.failure)))
	return TuneResult{
		DefaultTime:         duration(r.default_seconds),
		BestTime:            duration(r.best_seconds),
		Timed:               int(r.timed),
		Rejected:            int(r.rejected),
		DroppedKBlock:       int(r.dropped_k_block),
		DroppedTransfer:     int(r.dropped_transfer),
		DroppedSharedMemory: int(r.dropped_shared_memory),
		DroppedRegisters:    int(r.dropped_registers),
		DroppedUnsuited:     int(r.dropped_unsuited),
	}, err
}

// A search is the Go side of one Tune.
type search struct {
	ctx      context.Context
	progress func(TuneProgress)
	panicked any
}

// step runs beneath C frames, so it turns a panic into a request to stop.
func (s *search) step(progress TuneProgress) (stop bool) {
	defer func() {
		if value := recover(); value != nil {
			s.panicked, stop = value, true
		}
	}()
	if s.progress != nil {
		s.progress(progress)
	}
	return s.ctx.Err() != nil
}

// finish takes what C returned, and resumes a panic or adds the reason for stopping.
func (s *search) finish(err error) error {
	if s.panicked != nil {
		panic(s.panicked)
	}
	if failure, ok := err.(*Error); ok && failure.Status == ErrCanceled {
		return s.canceled()
	}
	return err
}

func (s *search) canceled() error {
	return &Error{ErrCanceled, "fp8rt.Plan.Tune: " + context.Cause(s.ctx).Error(), s.ctx.Err()}
}
