package main

import (
	"math"
	"math/rand/v2"
)

// A reference is the layer on the host, unquantized.
type reference struct{ weight, bias []float32 }

// relativeError returns norm(y - exact) / norm(exact) for the batch x.
func (r reference) relativeError(x, y []float32) float64 {
	var difference, norm float64
	for i, got := range y {
		row, column := x[i/outputs*inputs:][:inputs], i%outputs
		exact := float64(r.bias[column])
		for k, value := range row {
			exact += float64(value) * float64(r.weight[column*inputs+k])
		}
		difference, norm = math.Hypot(difference, float64(got)-exact), math.Hypot(norm, exact)
	}
	return difference / norm
}

func normal(random *rand.Rand, count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}
