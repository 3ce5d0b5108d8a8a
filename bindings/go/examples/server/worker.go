package main

import (
	"errors"

	"fp8rt.invalid/fp8rt"
)

// A worker is one goroutine's stream, and its buffers for the largest batch.
type worker struct {
	model   *model
	run     fp8rt.Run
	buffers batch
}

// A batch is x, ids, weights and y, each with a row for each token.
type batch [4]*fp8rt.Tensor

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
	for i, desc := range [...]fp8rt.TensorDesc{
		{DType: fp8rt.Float32, Rows: maxBatch, Cols: model.hidden},
		{DType: fp8rt.Int32, Rows: maxBatch, Cols: model.visits()},
		{DType: fp8rt.Float32, Rows: maxBatch, Cols: model.visits()},
		{DType: fp8rt.Float32, Rows: maxBatch, Cols: model.hidden},
	} {
		if w.buffers[i], err = ctx.NewTensor(desc); err != nil {
			return nil, err
		}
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
	unused := make([]float32, maxBatch*w.model.hidden)
	if err := w.step(fp8rt.Run{Plan: plan}, w.buffers, unused, unused); err != nil {
		return err
	}
	return plan.Prepare()
}

// infer runs one batch through views of the buffers' first rows.
func (w *worker) infer(input, output []float32) (err error) {
	var views batch
	defer views.close()
	for i, buffer := range w.buffers {
		if views[i], err = buffer.Rows(0, len(input)/w.model.hidden); err != nil {
			return err
		}
	}
	return w.step(w.run, views, input, output)
}

// step gives each token its own scales, so that no request's values change another's answer.
func (w *worker) step(run fp8rt.Run, b batch, input, output []float32) error {
	x, routing, y := b[0], fp8rt.Routing{IDs: b[1], Weights: b[2]}, b[3]
	ids, weights := w.model.route(input)
	err := errors.Join(
		fp8rt.Upload(run, x, input),
		fp8rt.Upload(run, routing.IDs, ids),
		fp8rt.Upload(run, routing.Weights, weights))
	if err != nil {
		return err
	}
	if err := w.model.device.Forward(run, x, routing, y, nil); err != nil {
		return err
	}
	return fp8rt.Download(run, y, output)
}

func (w *worker) close() {
	w.run.Stream.Close()
	w.buffers.close()
}

func (b *batch) close() {
	for _, t := range b {
		t.Close()
	}
}
