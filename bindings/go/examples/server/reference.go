package main

import (
	"math"
	"slices"
)

// e4m3 has the value of each code. The two NaNs are refused on loading.
var e4m3 = func() (values [256]float32) {
	for code := range values {
		values[code] = smallFloat(uint64(code), 4, 3)
	}
	return values
}()

// relativeError returns norm(y - reference) / norm(reference) for the tokens x.
func (l *layer) relativeError(x, y []float32) float64 {
	var difference, norm float64
	for first := 0; first < len(x); first += l.hidden {
		for i, want := range l.reference(x[first:][:l.hidden]) {
			difference, norm = math.Hypot(difference, float64(y[first+i])-want), math.Hypot(norm, want)
		}
	}
	return difference / max(norm, math.SmallestNonzeroFloat64)
}

// reference takes one token through one expert after another, with the file's own matrices.
func (l *layer) reference(x []float32) []float64 {
	y := make([]float64, l.hidden)
	add := func(e expert, weight float32) {
		gate, up := e.gate.times(x), e.up.times(x)
		for i := range up {
			up[i] *= gate[i] * float32(sigmoid(float64(gate[i])))
		}
		for i, value := range e.down.times(up) {
			y[i] += float64(weight) * float64(value)
		}
	}
	ids, weights := l.router.route(x)
	for j, id := range ids {
		add(l.experts[id], weights[j])
	}
	if l.shared != nil {
		add(*l.shared, l.router.sharedWeight(x))
	}
	return y
}

// times rounds x as the block recipe does. That moves a result by some percent, which would hide faults.
func (m matrix) times(x []float32) []float32 {
	x = rounded(x)
	y := make([]float32, m.rows)
	for row := range y {
		for first := 0; first < m.cols; first += tile {
			var sum float64
			codes := m.codes[row*m.cols+first:]
			for i, value := range x[first:min(first+tile, m.cols)] {
				sum += float64(value) * float64(e4m3[codes[i]])
			}
			y[row] += float32(sum) * m.scale(row, first)
		}
	}
	return y
}

// rounded takes each 128 values to e4m3 and back, scaled so that the largest is 448.
func rounded(x []float32) (result []float32) {
	for block := range slices.Chunk(x, tile) {
		scale := max(float64(slices.Max(block)), -float64(slices.Min(block)), 1e-30) / 448
		for _, value := range block {
			scaled := float64(value) / scale
			step := math.Ldexp(1, max(math.Ilogb(scaled), -6)-3)
			result = append(result, float32(math.RoundToEven(scaled/step)*step*scale))
		}
	}
	return result
}
