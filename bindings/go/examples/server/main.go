// Server serves one FP8 layer to many concurrent clients, on the best device.
//
// All workers share one context and one weight. Each has its own stream and buffers, and takes
// batches of any size from a queue. The clients check every answer against the host's arithmetic.
package main

import (
	"errors"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"

	"fp8rt.invalid/fp8rt"
)

const (
	inputs, outputs   = 200, 72 // the layer's K and N, which need be no multiple of anything
	maxBatch          = 24
	workers, clients  = 8, 32
	requestsPerClient = 4

	// Rounding to e4m3 costs each operand about 2.6%, so a product about 3.7%.
	tolerance = 0.06
)

// A request is a batch of rows. Its worker fills y, and then reports on done.
type request struct {
	x, y []float32
	done chan error
}

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, err := fp8rt.NewContext(&fp8rt.ContextOptions{Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer ctx.Close()
	info, err := ctx.Describe()
	if err != nil {
		return err
	}

	random := rand.New(rand.NewPCG(0, 0))
	host := reference{weight: normal(random, outputs*inputs), bias: normal(random, outputs)}
	model, err := loadModel(ctx, host.weight, host.bias)
	if err != nil {
		return err
	}
	defer model.close()

	queue := make(chan request)
	var serving sync.WaitGroup
	defer serving.Wait()
	defer close(queue)
	for range workers {
		w, err := newWorker(ctx, model)
		if err != nil {
			return err
		}
		serving.Add(1)
		go func() {
			defer serving.Done()
			defer w.close()
			for r := range queue {
				r.done <- w.infer(r.x, r.y)
			}
		}()
	}

	worst, failures := make([]float64, clients), make([]error, clients)
	var asking sync.WaitGroup
	for id := range clients {
		asking.Add(1)
		go func() {
			defer asking.Done()
			worst[id], failures[id] = client(id, queue, host)
		}()
	}
	asking.Wait()
	if err := errors.Join(failures...); err != nil {
		return err
	}
	fmt.Printf("%d workers on %s (%s) served %d batches, with a relative error of at most %.3f\n",
		workers, info.Device, info.Name, clients*requestsPerClient, slices.Max(worst))
	return nil
}

// client sends batches of changing size, and returns the worst error among their answers.
func client(id int, queue chan<- request, host reference) (worst float64, err error) {
	random := rand.New(rand.NewPCG(1, uint64(id)))
	for range requestsPerClient {
		rows := 1 + random.IntN(maxBatch)
		r := request{normal(random, rows*inputs), make([]float32, rows*outputs), make(chan error)}
		queue <- r
		if err := <-r.done; err != nil {
			return 0, err
		}
		worst = max(worst, host.relativeError(r.x, r.y))
		if !(worst <= tolerance) {
			return 0, fmt.Errorf("client %d: a batch of %d rows has a relative error of %g", id, rows, worst)
		}
	}
	return worst, nil
}
