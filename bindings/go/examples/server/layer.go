package main

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"fp8rt.invalid/fp8rt"
)

// A layer is a checkpoint's MoE layer, on the host.
type layer struct {
	name    string // such as model.layers.0.mlp
	hidden  int
	experts []expert
	shared  *expert // which every token visits, or nil
	router  router
}

// An expert computes down @ (silu(gate @ x) * (up @ x)).
type expert struct{ gate, up, down matrix }

// A matrix is a weight's e4m3 codes and its scales, as the file has them.
type matrix struct {
	name       string
	rows, cols int
	codes      []byte
	block      fp8rt.Block
	scales     []float32
}

const tile = 128

func tiles(extent int) int { return (extent + tile - 1) / tile }

func (m matrix) scale(row, col int) float32 {
	switch m.block {
	case fp8rt.BlockTensor:
		return m.scales[0]
	case fp8rt.BlockRow:
		return m.scales[row]
	}
	return m.scales[row/tile*tiles(m.cols)+col/tile]
}

// loadLayer reads the layer whose name starts with `name`, or else the first. A topK of 0 is the model's.
func loadLayer(path, name string, topK int) (*layer, error) {
	c, err := openCheckpoint(path)
	if err != nil {
		return nil, err
	}
	l := &layer{}
	if l.name, err = c.findLayer(name); err != nil {
		return nil, err
	}
	if l.router, err = c.router(l.name, topK); err != nil {
		return nil, err
	}
	l.hidden = len(l.router.weight[0])
	l.experts = make([]expert, len(l.router.weight))
	for i := range l.experts {
		// The first expert says how wide all are.
		if l.experts[i], err = c.expert(fmt.Sprintf("%s.experts.%d", l.name, i), l.hidden, l.experts[0].gate.rows); err != nil {
			return nil, err
		}
	}
	for _, shared := range []string{".shared_expert", ".shared_experts"} {
		if l.shared == nil && c.has(l.name+shared+".down_proj.weight") {
			e, err := c.expert(l.name+shared, l.hidden, 0)
			if err != nil {
				return nil, err
			}
			l.shared = &e
		}
	}
	// To pass over a bias or an expert would serve another model. Inputs get dynamic scales here.
	for _, each := range slices.Sorted(maps.Keys(c.files)) {
		static := strings.HasSuffix(each, ".input_scale") || strings.HasSuffix(each, ".activation_scale")
		if strings.HasPrefix(each, l.name+".") && !c.used[each] && !static {
			return nil, fmt.Errorf("%s has no place in a layer of %d experts without biases", each, len(l.experts))
		}
	}
	return l, nil
}

var inExperts = regexp.MustCompile(`^(.*)\.experts\.(\d+\.)?`)

func (c *checkpoint) findLayer(name string) (string, error) {
	absent := map[string]int{} // for each layer, how many of its tensors are in shards that are not there
	present, stacked := map[string]bool{}, ""
	for each, path := range c.files {
		match := inExperts.FindStringSubmatch(each)
		if match == nil || name != "" && !strings.HasPrefix(each, strings.TrimSuffix(name, ".")+".") {
			continue
		}
		if match[2] == "" {
			stacked = max(stacked, each)
			continue
		}
		if _, known := present[path]; !known {
			present[path] = exists(path)
		}
		absent[match[1]] += 0
		if !present[path] {
			absent[match[1]]++
		}
	}
	switch {
	case len(absent) == 0 && stacked != "":
		return "", fmt.Errorf("%s holds a stack of experts, but each must be stored alone", stacked)
	case len(absent) == 0:
		return "", fmt.Errorf("%s has no tensor like experts.0.gate_proj.weight", cmp.Or(name, "the checkpoint"))
	}
	// model.layers.2 comes before model.layers.10, and both before mtp.layers.0.
	root := func(name string) string { return strings.Split(name, ".")[0] }
	return slices.MinFunc(slices.Collect(maps.Keys(absent)), func(a, b string) int {
		return cmp.Or(absent[a]-absent[b], strings.Compare(root(a), root(b)), len(a)-len(b), strings.Compare(a, b))
	}), nil
}

// expert reads one of any width, if inner is 0.
func (c *checkpoint) expert(name string, hidden, inner int) (e expert, err error) {
	parts := [3]string{".gate_proj", ".up_proj", ".down_proj"}
	if c.has(name+".w1.weight") || c.has(name+".w2.weight") {
		parts = [3]string{".w1", ".w3", ".w2"} // Mixtral's
	}
	for i, m := range []*matrix{&e.gate, &e.up, &e.down} {
		if *m, err = c.matrix(name + parts[i]); err != nil {
			return e, err
		}
		inner = cmp.Or(inner, m.rows)
		want := [2]int{inner, hidden}
		if m == &e.down {
			want = [2]int{hidden, inner}
		}
		if shape := [2]int{m.rows, m.cols}; shape != want {
			return e, fmt.Errorf("%s has shape %v, but the router and the other weights call for %v", m.name, shape, want)
		}
	}
	return e, nil
}

func (c *checkpoint) matrix(module string) (matrix, error) {
	t, err := c.read(module+".weight", "F8_E4M3")
	if err != nil {
		return matrix{}, err
	}
	if len(t.shape) != 2 {
		return matrix{}, fmt.Errorf("%s has shape %v, but must be a matrix", t.name, t.shape)
	}
	m := matrix{name: t.name, rows: t.shape[0], cols: t.shape[1], codes: t.data}
	if at := slices.IndexFunc(m.codes, func(code byte) bool { return code&0x7f == 0x7f }); at >= 0 {
		return m, fmt.Errorf("%s holds NaN at [%d %d]", m.name, at/m.cols, at%m.cols)
	}

	// In spite of its name, weight_scale_inv multiplies the codes too.
	name, other := m.name+"_scale_inv", m.name+"_scale"
	switch {
	case c.has(name) && c.has(other):
		return m, fmt.Errorf("%s has both %s and %s", m.name, name, other)
	case c.has(other):
		name = other
	case !c.has(name):
		return m, fmt.Errorf("%s has neither %s nor %s", m.name, name, other)
	}
	var shape []int
	if m.scales, shape, err = c.floats(name); err != nil {
		return m, err
	}
	blocks := []int{tiles(m.rows), tiles(m.cols)}
	switch {
	case len(m.scales) == 1:
		m.block = fp8rt.BlockTensor
	case slices.Equal(shape, blocks):
		m.block = fp8rt.Block128x128
	case slices.Equal(shape, []int{m.rows}) || slices.Equal(shape, []int{m.rows, 1}):
		m.block = fp8rt.BlockRow
	default:
		return m, fmt.Errorf("%s has shape %v, but a %dx%d weight takes %v for 128x128 blocks, [%[3]d 1] for rows, or one scale",
			name, shape, m.rows, m.cols, blocks)
	}
	return m, nil
}

// rows reads a router's matrix, which most checkpoints leave unquantized.
func (c *checkpoint) rows(module string) (rows [][]float32, err error) {
	name := module + ".weight"
	if c.has(name+"_scale_inv") || c.has(name+"_scale") {
		m, err := c.matrix(module)
		if err != nil {
			return nil, err
		}
		for row := range m.rows {
			values := make([]float32, m.cols)
			for col := range values {
				values[col] = e4m3[m.codes[row*m.cols+col]] * m.scale(row, col)
			}
			rows = append(rows, values)
		}
		return rows, nil
	}
	values, shape, err := c.floats(name)
	if err != nil {
		return nil, err
	}
	if len(shape) != 2 {
		return nil, fmt.Errorf("%s has shape %v, but must be a matrix", name, shape)
	}
	return slices.Collect(slices.Chunk(values, shape[1])), nil
}
