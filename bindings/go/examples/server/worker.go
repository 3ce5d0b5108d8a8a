package main

import "fp8rt.invalid/fp8rt"

// A worker is one goroutine's stream, and its buffers for the largest batch.
type worker struct {
	model *model
	run   fp8rt.Run
	x, y  *fp8rt.Tensor
}

func newWorker(ctx *fp8rt.Context, model *model) (_ *worker, err error) {
	w := &worker{model: model}
	defer func() {
		if err != nil {
			w.close()
		}
	}()
	if w.run.Stream, err = ctx.NewStream(); err != nil {
		return nil, err
	}
	if w.x, err = newMatrix(ctx, maxBatch, inputs); err != nil {
		return nil, err
	}
	if w.y, err = newMatrix(ctx, maxBatch, outputs); err != nil {
		return nil, err
	}
	if err := w.prepare(ctx); err != nil {
		return nil, err
	}
	return w, nil
}

// prepare loads the kernels for every batch size, so that no request waits for a compiler.
func (w *worker) prepare(ctx *fp8rt.Context) error {
	plan, err := ctx.NewPlan()
	if err != nil {
		return err
	}
	defer plan.Close()
	if err := w.model.forward(fp8rt.Run{Plan: plan}, w.x, w.y); err != nil {
		return err
	}
	return plan.Prepare()
}

// infer runs one batch through views of the buffers' first rows.
func (w *worker) infer(input, output []float32) error {
	rows := len(input) / inputs
	x, err := w.x.Rows(0, rows)
	if err != nil {
		return err
	}
	defer x.Close()
	y, err := w.y.Rows(0, rows)
	if err != nil {
		return err
	}
	defer y.Close()

	if err := fp8rt.Upload(w.run, x, input); err != nil {
		return err
	}
	if err := w.model.forward(w.run, x, y); err != nil {
		return err
	}
	return fp8rt.Download(w.run, y, output)
}

func (w *worker) close() {
	w.run.Stream.Close()
	w.x.Close()
	w.y.Close()
}
