// Server serves one MoE layer of an FP8 checkpoint to many concurrent clients, on the best device.
//
//	go run ./examples/server [-top-k K] [CHECKPOINT [LAYER]]
//
// CHECKPOINT is a safetensors file, an index of shards or a folder, and LAYER a name such as
// model.layers.3. Without arguments it writes a sample checkpoint, and serves that.
//
// All workers share one context and the experts. Each has its own stream and buffers, and takes
// batches of any size from a queue. The clients check every answer against the host's arithmetic.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"

	"fp8rt.invalid/fp8rt"
)

const (
	maxBatch          = 16
	workers, clients  = 4, 8
	requestsPerClient = 3

	// Between an expert's two products, a difference in the last bits tips some values to the next code.
	tolerance = 0.02
)

// A request is a batch of tokens. Its worker fills y, and then reports on done.
type request struct {
	x, y []float32
	done chan error
}

func main() {
	log.SetFlags(0)
	topK := flag.Int("top-k", 0, "experts for each token, in place of config.json's")
	flag.Usage = func() {
		log.Print("usage: server [-top-k K] [CHECKPOINT [LAYER]]")
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() > 2 || strings.HasPrefix(flag.Arg(1), "-") {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(flag.Arg(0), flag.Arg(1), *topK); err != nil {
		log.Fatal("server: ", err)
	}
}

func run(path, name string, topK int) (err error) {
	if path == "" {
		if path, err = os.MkdirTemp("", "fp8rt-sample-"); err != nil {
			return err
		}
		defer os.RemoveAll(path)
		if err := writeSample(path); err != nil {
			return err
		}
	}
	host, err := loadLayer(path, name, topK)
	if err != nil {
		return err
	}
	fmt.Printf("%s: %d experts of %dx%d, and the top %d by %s\n", host.name, len(host.experts),
		host.experts[0].gate.rows, host.hidden, host.router.TopK, host.router.Scoring)
	return serve(host)
}

func serve(host *layer) error {
	ctx, err := fp8rt.NewContext(&fp8rt.ContextOptions{Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer ctx.Close()
	info, err := ctx.Describe()
	if err != nil {
		return err
	}

	model, err := loadModel(ctx, host)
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
	fmt.Printf("%d workers on %s (%s) served %d batches, with a relative error of at most %.1e\n",
		workers, info.Device, info.Name, clients*requestsPerClient, slices.Max(worst))
	return nil
}

// client sends batches of changing size, and returns the relative error of their answers.
func client(id int, queue chan<- request, host *layer) (float64, error) {
	random := rand.New(rand.NewPCG(1, uint64(id)))
	var x, y []float32
	for range requestsPerClient {
		size := (1 + random.IntN(maxBatch)) * host.hidden
		r := request{normal(random, size), make([]float32, size), make(chan error)}
		queue <- r
		if err := <-r.done; err != nil {
			return 0, err
		}
		x, y = append(x, r.x...), append(y, r.y...)
	}
	distance := host.relativeError(x, y)
	if !(distance <= tolerance) {
		return 0, fmt.Errorf("client %d: the answers of %s have a relative error of %g", id, host.name, distance)
	}
	return distance, nil
}
