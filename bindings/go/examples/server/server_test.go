package main

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fp8rt.invalid/fp8rt"
)

const (
	gate   = sampleLayer + ".experts.1.gate_proj.weight"
	scales = gate + "_scale_inv"
)

var sample = sampleTensors()

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %q", err, text)
	}
}

// saved returns a new folder with model.safetensors and, unless it is empty, config.json.
func saved(t *testing.T, tensors []tensor, config string) string {
	folder := t.TempDir()
	check(t, writeSafetensors(filepath.Join(folder, "model.safetensors"), tensors))
	if config != "" {
		check(t, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o666))
	}
	return folder
}

func without(name string) []tensor {
	return slices.DeleteFunc(slices.Clone(sample), func(t tensor) bool { return t.name == name })
}

func with(t tensor) []tensor { return append(without(t.name), t) }

func renamed(pairs ...string) []tensor {
	tensors := slices.Clone(sample)
	for i := range tensors {
		tensors[i].name = strings.NewReplacer(pairs...).Replace(tensors[i].name)
	}
	return tensors
}

// rescaled gives each weight one scale, or one for each row.
func rescaled(byRow bool) []tensor {
	tensors, random := slices.Clone(sample), rand.New(rand.NewPCG(2, 0))
	for i := 2; i < len(tensors); i += 2 {
		weight, rows := tensors[i-1], 1
		if byRow {
			rows = weight.shape[0]
		}
		tensors[i] = sampleScales(random, weight.name+"_scale", rows, 1)
	}
	return tensors
}

// answer loads a layer, and returns its relative error on two tokens.
func answer(t *testing.T, ctx *fp8rt.Context, path string) (float64, error) {
	l, err := loadLayer(path, "", 2)
	if err != nil {
		return 0, err
	}
	m, err := loadModel(ctx, l)
	if err != nil {
		return 0, err
	}
	defer m.close()
	w, err := newWorker(ctx, m)
	check(t, err)
	defer w.close()
	x, y := normal(rand.New(rand.NewPCG(3, 0)), 2*l.hidden), make([]float32, 2*l.hidden)
	check(t, w.infer(x, y))
	return l.relativeError(x, y), nil
}

func newContext(t *testing.T) *fp8rt.Context {
	ctx, err := fp8rt.NewContext(nil)
	check(t, err)
	t.Cleanup(func() { ctx.Close() })
	return ctx
}

func TestServesEachKindOfCheckpoint(t *testing.T) {
	ctx, random := newContext(t), rand.New(rand.NewPCG(4, 0))
	for name, tensors := range map[string][]tensor{
		"Mixtral's names": renamed("mlp", "block_sparse_moe", "gate_proj", "w1", "up_proj", "w3", "down_proj", "w2"),
		"tensor scales":   append(rescaled(false), sampleScales(random, sampleLayer+".experts.0.up_proj.input_scale", 1, 1)),
		"row scales":      rescaled(true),
		"an FP8 router":   append(without(sampleLayer+".gate.weight"), sampleWeight(random, sampleLayer+".gate.weight", sampleExperts, sampleHidden)...),
		"a wide shared expert": slices.Concat(sample, sampleExpert(random, sampleLayer+".shared_expert", 300),
			[]tensor{sampleScales(random, sampleLayer+".shared_expert_gate.weight", 1, sampleHidden)}),
	} {
		if distance, err := answer(t, ctx, saved(t, tensors, "")); err != nil || !(distance <= tolerance) {
			t.Errorf("%s: a relative error of %g, and %v", name, distance, err)
		}
	}
}

func TestFindsALayerAmongShards(t *testing.T) {
	folder, files := t.TempDir(), map[string]string{}
	tensors := slices.Concat(renamed(".0.mlp", ".1.mlp"), renamed(".0.mlp", ".2.mlp"), renamed(".0.mlp", ".10.mlp"))
	for file, shard := range map[string][]tensor{"absent": tensors[:9], "a.safetensors": tensors[9:50], "b.safetensors": tensors[50:]} {
		for _, each := range shard {
			files[each.name] = file
		}
		if file != "absent" {
			check(t, writeSafetensors(filepath.Join(folder, file), shard))
		}
	}
	index, err := json.Marshal(map[string]any{"weight_map": files})
	check(t, err)
	check(t, os.WriteFile(filepath.Join(folder, indexName), index, 0o666))

	finds := func(file, name, want string) {
		t.Helper()
		l, err := loadLayer(filepath.Join(folder, file), name, 0)
		if check(t, err); l.name != want {
			t.Errorf("%q in %q is %s, want %s", name, file, l.name, want)
		}
	}
	finds("", "", "model.layers.2.mlp")
	finds("a.safetensors", "model.layers.2.mlp.experts", "model.layers.2.mlp")
	finds(indexName, "model.layers.10", "model.layers.10.mlp")
	_, err = loadLayer(folder, "model.layers.1", 0)
	wantError(t, err, "model.layers.1.mlp.gate.weight: stat "+filepath.Join(folder, "absent"))

	check(t, writeSafetensors(filepath.Join(folder, "model.safetensors"), sample))
	finds("", "", sampleLayer)
}

func TestErrorsNameTheTensorAndTheCause(t *testing.T) {
	ctx, one := newContext(t), []byte{0x80, 0x3f}
	byRow := sampleScales(rand.New(rand.NewPCG(5, 0)), scales, sampleInner, 1)
	for want, tensors := range map[string][]tensor{
		"no tensor " + gate:                           without(gate),
		"no tensor " + sampleLayer + ".gate.weight":   without(sampleLayer + ".gate.weight"),
		"no tensor like":                              sample[:1],
		"experts.gate_up_proj holds a stack":          {{sampleLayer + ".experts.gate_up_proj", "BF16", nil, one}},
		gate + " has neither":                         without(scales),
		gate + " has both":                            with(tensor{gate + "_scale", "BF16", nil, one}),
		gate + " is BF16, but must be F8_E4M3":        with(tensor{gate, "BF16", []int{1, 1}, one}),
		gate + " has shape [2], but must be a matrix": with(tensor{gate, "F8_E4M3", []int{2}, one}),
		gate + " has shape [-1 -2]":                   with(tensor{gate, "F8_E4M3", []int{-1, -2}, one}),
		gate + " has offsets":                         with(tensor{gate, "F8_E4M3", []int{1 << 32, 1 << 32}, nil}),
		gate + " holds NaN at [0 1]":                  with(tensor{gate, "F8_E4M3", []int{1, 2}, []byte{0, 0xff}}),
		gate + " has shape [129 129], but the router": with(tensor{gate, "F8_E4M3", []int{129, 129}, make([]byte, 129*129)}),
		gate + ", one has scales for rows":            with(byRow),
		scales + " has shape [1 2]":                   with(tensor{scales, "F8_E8M0", []int{1, 2}, one}),
		scales + " holds -Inf":                        with(tensor{scales, "F16", nil, []byte{0, 0xfc}}),
		"experts.6.w1.bias has no place":              with(tensor{sampleLayer + ".experts.6.w1.bias", "BF16", nil, one}),
	} {
		_, err := answer(t, ctx, saved(t, tensors, ""))
		wantError(t, err, want)
	}

	for config, want := range map[string]string{
		`{"text_config": {"num_experts_per_tok": 7}}`: "gate.weight allows 1 to 6",
		`{"n_group": 4, "topk_group": 1}`:             "n_group is 4",
		`{"hidden_act": "gelu"}`:                      `hidden_act is "gelu"`,
		`{`:                                           "config.json: unexpected end",
	} {
		_, err := loadLayer(saved(t, sample, config), "", 0)
		wantError(t, err, want)
	}

	path := filepath.Join(saved(t, sample, ""), "model.safetensors")
	whole, err := os.ReadFile(path)
	check(t, err)
	for want, contents := range map[string][]byte{
		"down_proj.weight_scale_inv ends 1 bytes past the end": whole[:len(whole)-1],
		"claims a header of": whole[:100],
		"only 0 bytes":       nil,
		"Git LFS":            []byte("version https://git-lfs.github.com/spec/v1\n"),
	} {
		check(t, os.WriteFile(path, contents, 0o666))
		_, err := loadLayer(path, "", 0)
		wantError(t, err, want)
	}
}

func TestDecodesScales(t *testing.T) {
	for _, each := range []struct {
		dtype string
		bits  uint64
		want  float32
	}{{"F16", 0xbe00, -1.5}, {"F16", 3, 0x3p-24}, {"BF16", 0x3fc0, 1.5}, {"F8_E8M0", 125, 0.25}} {
		if got := formats[each.dtype].decode(each.bits); got != each.want {
			t.Errorf("%v is %g", each, got)
		}
	}
}

func TestRoutes(t *testing.T) {
	// With these logits, softmax gives 1/16, 3/16, 4/16 and 8/16, and sigmoid 1/2, 3/4, 4/5 and 8/9.
	weight := [][]float32{{0}, {float32(math.Log(3))}, {float32(math.Log(4))}, {float32(math.Log(8))}}
	plain := config{TopK: 2, Factor: 1, Groups: 1, TopGroups: 1}
	normalized := plain
	normalized.Normalize = true
	grouped := config{TopK: 2, Normalize: true, Scoring: "sigmoid", Factor: 2.5, Groups: 2, TopGroups: 1}
	for _, each := range []struct {
		router  router
		ids     []int32
		weights []float32
	}{
		{router{config: plain, weight: weight}, []int32{3, 2}, []float32{0.5, 0.25}},
		{router{config: normalized, weight: weight}, []int32{3, 2}, []float32{2. / 3, 1. / 3}},
		{router{config: grouped, weight: weight, bias: []float32{0.3, 0, -0.7, 0}}, []int32{0, 1}, []float32{1, 1.5}},
	} {
		ids, weights := each.router.route([]float32{1})
		near := func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-6 }
		if !slices.Equal(ids, each.ids) || !slices.EqualFunc(weights, each.weights, near) {
			t.Errorf("%+v chose %v with %v", each.router.config, ids, weights)
		}
	}
}
