package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A checkpoint is tensors in one safetensors file or in many. It reads only those that are asked for.
type checkpoint struct {
	folder  string
	files   map[string]string // the path of each tensor's file
	headers map[string]header // by path
	used    map[string]bool
}

// A header lists a file's tensors, whose offsets count from start.
type header struct {
	entries     map[string]json.RawMessage
	start, size int64
}

type entry struct {
	DType   string   `json:"dtype"`
	Shape   []int    `json:"shape"`
	Offsets [2]int64 `json:"data_offsets"`
}

type tensor struct {
	name, dtype string
	shape       []int
	data        []byte
}

const indexName = "model.safetensors.index.json"

// openCheckpoint takes a file, an index of shards or a folder. A shard brings the others that the
// index beside it lists, since a layer may lie in two.
func openCheckpoint(path string) (*checkpoint, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	c := &checkpoint{filepath.Dir(path), map[string]string{}, map[string]header{}, map[string]bool{}}
	switch {
	case info.IsDir():
		c.folder = path
		return c, c.addFolder()
	case strings.HasSuffix(path, ".json"):
		c.files, err = readIndex(path)
		return c, err
	}
	// An index that is missing, or is of other files, does not concern this one.
	shards, _ := readIndex(filepath.Join(c.folder, indexName))
	if slices.Contains(slices.Collect(maps.Values(shards)), filepath.Clean(path)) {
		c.files = shards
	}
	return c, c.addFile(path)
}

// addFolder prefers a whole model to an index, as transformers does: saving can leave a stale one.
func (c *checkpoint) addFolder() (err error) {
	if whole := filepath.Join(c.folder, "model.safetensors"); exists(whole) {
		return c.addFile(whole)
	}
	if index := filepath.Join(c.folder, indexName); exists(index) {
		c.files, err = readIndex(index)
		return err
	}
	files, err := os.ReadDir(c.folder)
	for _, file := range files {
		if name := file.Name(); strings.HasSuffix(name, ".safetensors") && !strings.HasPrefix(name, ".") {
			err = errors.Join(err, c.addFile(filepath.Join(c.folder, name)))
		}
	}
	if err == nil && len(c.files) == 0 {
		return fmt.Errorf("%s holds no safetensors file", c.folder)
	}
	return err
}

func (c *checkpoint) addFile(path string) error {
	h, err := c.header(path)
	for name := range h.entries {
		if other, ok := c.files[name]; ok && other != filepath.Clean(path) {
			return fmt.Errorf("%s is in both %s and %s", name, other, path)
		}
		c.files[name] = filepath.Clean(path)
	}
	return err
}

func readIndex(path string) (map[string]string, error) {
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if err := readJSON(path, &index); err != nil {
		return nil, err
	}
	if len(index.Files) == 0 {
		return nil, fmt.Errorf("%s has no weight_map, so it is no index of shards", path)
	}
	for name, file := range index.Files {
		if !filepath.IsLocal(file) {
			return nil, fmt.Errorf("%s puts %s in %q, which is outside its folder", path, name, file)
		}
		index.Files[name] = filepath.Join(filepath.Dir(path), file)
	}
	return index.Files, nil
}

func (c *checkpoint) header(path string) (header, error) {
	if h, ok := c.headers[path]; ok {
		return h, nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return header{}, err
	}
	bad := func(cause any) (header, error) {
		return header{}, fmt.Errorf("%s is not a whole safetensors file: %v", path, cause)
	}
	if info.Size() < 8 {
		return bad(fmt.Sprintf("it has only %d bytes", info.Size()))
	}
	first, err := readAt(path, 0, 8)
	if err != nil {
		return header{}, err
	}
	if string(first) == "version " {
		return bad("it is a Git LFS pointer; run git lfs pull")
	}
	const longestHeader = 100_000_000 // the format's own limit
	length := binary.LittleEndian.Uint64(first)
	if length > uint64(min(longestHeader, info.Size()-8)) {
		return bad(fmt.Sprintf("it has %d bytes, and claims a header of %d", info.Size(), length))
	}
	text, err := readAt(path, 8, int64(length))
	if err != nil {
		return header{}, err
	}
	h := header{start: 8 + int64(length), size: info.Size() - 8 - int64(length)}
	if err := json.Unmarshal(text, &h.entries); err != nil {
		return bad(fmt.Sprint("its header is no JSON object: ", err))
	}
	delete(h.entries, "__metadata__")
	c.headers[path] = h
	return h, nil
}

func (c *checkpoint) has(name string) bool { return c.files[name] != "" }

// read returns a tensor of one of the given dtypes.
func (c *checkpoint) read(name string, dtypes ...string) (tensor, error) {
	path := c.files[name]
	if path == "" {
		return tensor{}, fmt.Errorf("there is no tensor %s", name)
	}
	c.used[name] = true
	h, err := c.header(path)
	if err != nil {
		return tensor{}, fmt.Errorf("%s: %w", name, err)
	}
	if h.entries[name] == nil {
		return tensor{}, fmt.Errorf("%s is not in %s, where the index puts it", name, path)
	}
	var e entry
	if err := json.Unmarshal(h.entries[name], &e); err != nil {
		return tensor{}, fmt.Errorf("%s has a bad entry in the header: %w", name, err)
	}
	if !slices.Contains(dtypes, e.DType) {
		return tensor{}, fmt.Errorf("%s is %s, but must be %s", name, e.DType, strings.Join(dtypes, " or "))
	}
	needed := float64(formats[e.DType].size) // a float, which cannot wrap around
	for _, extent := range e.Shape {
		needed *= float64(max(extent, 0))
	}
	switch begin, end := e.Offsets[0], e.Offsets[1]; {
	case !(needed > 0):
		return tensor{}, fmt.Errorf("%s has shape %v, and so no elements", name, e.Shape)
	case begin < 0 || end < begin || float64(end-begin) != needed:
		return tensor{}, fmt.Errorf("%s has offsets %v, but %s %v takes %.0f bytes", name, e.Offsets, e.DType, e.Shape, needed)
	case end > h.size:
		return tensor{}, fmt.Errorf("%s ends %d bytes past the end of %s, which is cut short", name, end-h.size, path)
	}
	data, err := readAt(path, h.start+e.Offsets[0], int64(needed))
	if err != nil {
		return tensor{}, fmt.Errorf("%s: %w", name, err)
	}
	return tensor{name, e.DType, e.Shape, data}, nil
}

// floats returns a tensor's values and its shape.
func (c *checkpoint) floats(name string) ([]float32, []int, error) {
	t, err := c.read(name, "F32", "BF16", "F16", "F64", "F8_E8M0")
	if err != nil {
		return nil, nil, err
	}
	format := formats[t.dtype]
	values := make([]float32, len(t.data)/format.size)
	for i := range values {
		var bits [8]byte
		copy(bits[:format.size], t.data[i*format.size:])
		values[i] = format.decode(binary.LittleEndian.Uint64(bits[:]))
		if value := float64(values[i]); math.IsNaN(value) || math.IsInf(value, 0) {
			return nil, nil, fmt.Errorf("%s holds %v, but must be finite", name, value)
		}
	}
	return values, t.shape, nil
}

var formats = map[string]struct {
	size   int
	decode func(bits uint64) float32
}{
	"F64":  {8, func(bits uint64) float32 { return float32(math.Float64frombits(bits)) }},
	"F32":  {4, func(bits uint64) float32 { return math.Float32frombits(uint32(bits)) }},
	"BF16": {2, func(bits uint64) float32 { return math.Float32frombits(uint32(bits) << 16) }},
	"F16": {2, func(bits uint64) float32 {
		if bits&0x7c00 == 0x7c00 { // an infinity or a NaN
			return math.Float32frombits(uint32(bits>>15<<31 | 0x7f800000 | bits&0x3ff))
		}
		return smallFloat(bits, 5, 10)
	}},
	// A bare exponent. Its NaN, 0xff, becomes an infinity, which is refused as well.
	"F8_E8M0": {1, func(bits uint64) float32 { return float32(math.Ldexp(1, int(bits)-127)) }},
	"F8_E4M3": {size: 1},
}

// smallFloat decodes a finite number with so many bits of exponent and of mantissa.
func smallFloat(bits uint64, exponentBits, mantissaBits int) float32 {
	exponent, mantissa := int(bits>>mantissaBits)&(1<<exponentBits-1), bits&(1<<mantissaBits-1)
	if exponent > 0 {
		mantissa += 1 << mantissaBits
	}
	bias, sign := 1<<(exponentBits-1)-1, 1-2*float64(bits>>(exponentBits+mantissaBits))
	return float32(sign * math.Ldexp(float64(mantissa), max(exponent, 1)-bias-mantissaBits))
}

func readAt(path string, offset, length int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data := make([]byte, length)
	_, err = file.ReadAt(data, offset)
	return data, err
}

func readJSON(path string, into any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, into); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
