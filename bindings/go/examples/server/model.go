package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"fp8rt.invalid/fp8rt"
)

// A model is what the workers share. Nothing writes to it once it is loaded.
type model struct {
	*layer
	device fp8rt.Experts
	// A shared expert is a sum over its inner features, so it is cut into parts as wide as the other
	// experts. They follow those in the stacks, and every token goes to them.
	sharedParts int
}

// loadModel stacks the experts' codes as they are.
//
// A gate's rows lie above up's in one matrix, and no block may hold some of each. So the inner width
// is rounded up to whole blocks with zeros, which add nothing to the result.
func loadModel(ctx *fp8rt.Context, l *layer) (_ *model, err error) {
	inner := tiles(l.experts[0].gate.rows) * tile
	var ups, downs [][]window
	add := func(e expert, first int) {
		ups = append(ups, []window{{e.gate, first, 0, inner, l.hidden}, {e.up, first, 0, inner, l.hidden}})
		downs = append(downs, []window{{e.down, 0, first, l.hidden, inner}})
	}
	for _, e := range l.experts {
		add(e, 0)
	}
	for first := 0; l.shared != nil && first < l.shared.gate.rows; first += inner {
		add(*l.shared, first)
	}

	m := &model{l, fp8rt.Experts{Recipe: fp8rt.RecipeBlock, Activation: fp8rt.SiLU}, len(ups) - len(l.experts)}
	if m.device.Up, err = newStack(ctx, ups); err == nil {
		m.device.Down, err = newStack(ctx, downs)
	}
	if err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

// visits returns how many matrices of a stack each token meets.
func (m *model) visits() int { return m.router.TopK + m.sharedParts }

// route returns visits() ids and weights for each token of x.
func (m *model) route(x []float32) (ids []int32, weights []float32) {
	for token := range slices.Chunk(x, m.hidden) {
		chosen, theirs := m.router.route(token)
		ids, weights = append(ids, chosen...), append(weights, theirs...)
		for part := range m.sharedParts {
			ids, weights = append(ids, int32(len(m.experts)+part)), append(weights, m.router.sharedWeight(token))
		}
	}
	return ids, weights
}

func (m *model) close() {
	m.device.Up.Close()
	m.device.Down.Close()
}

// A window is a rectangle of a matrix, which starts on a block's edge and has zeros where it juts out.
type window struct {
	of                    matrix
	top, left, rows, cols int
}

func (w window) appendCodes(codes []byte) []byte {
	for row := w.top; row < w.top+w.rows; row++ {
		codes = append(codes, make([]byte, w.cols)...)
		if row < w.of.rows {
			copy(codes[len(codes)-w.cols:], w.of.codes[row*w.of.cols:][w.left:w.of.cols])
		}
	}
	return codes
}

func (w window) appendScales(scales []float32, block fp8rt.Block) []float32 {
	down, across := tile, tile
	if block == fp8rt.BlockRow {
		down, across = 1, w.cols
	}
	for row := w.top; row < w.top+w.rows; row += down {
		for col := w.left; col < w.left+w.cols; col += across {
			scales = append(scales, w.of.scale(min(row, w.of.rows-1), min(col, w.of.cols-1)))
		}
	}
	return scales
}

// newStack makes each of its matrices from windows, one above the other.
func newStack(ctx *fp8rt.Context, matrices [][]window) (*fp8rt.Tensor, error) {
	// A whole tensor's scale is repeated for each block, since a gate's differs from its up's.
	var finer matrix
	for _, w := range slices.Concat(matrices...) {
		if finer.block == fp8rt.BlockTensor {
			finer = w.of
		} else if w.of.block != fp8rt.BlockTensor && w.of.block != finer.block {
			return nil, fmt.Errorf("of %s and %s, one has scales for rows and one for blocks", finer.name, w.of.name)
		}
	}
	first, block := matrices[0], cmp.Or(finer.block, fp8rt.Block128x128)
	stack, err := ctx.NewTensor(fp8rt.TensorDesc{
		DType: fp8rt.E4M3FN, Block: block,
		Matrices: len(matrices), Rows: len(first) * first[0].rows, Cols: first[0].cols,
	})
	if err != nil {
		return nil, err
	}
	var codes []byte
	var scales []float32
	for i, windows := range matrices {
		codes, scales = codes[:0], scales[:0]
		for _, w := range windows {
			codes, scales = w.appendCodes(codes), w.appendScales(scales, block)
		}
		if err := uploadMatrix(stack, i, codes, scales); err != nil {
			stack.Close()
			return nil, err
		}
	}
	return stack, nil
}

// uploadMatrix waits for the default stream, so after it the matrix is ready for every other.
func uploadMatrix(stack *fp8rt.Tensor, index int, codes []byte, scales []float32) error {
	view, err := stack.Matrices(index, 1)
	if err != nil {
		return err
	}
	defer view.Close()
	itsScales, err := view.Scales()
	if err != nil {
		return err
	}
	defer itsScales.Close()
	return errors.Join(fp8rt.Upload(fp8rt.Run{}, view, codes), fp8rt.Upload(fp8rt.Run{}, itsScales, scales))
}
