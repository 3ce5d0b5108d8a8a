package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
)

// Neither width is a multiple of 128, so the blocks at two edges are partial.
const (
	sampleLayer                              = "model.layers.0.mlp"
	sampleExperts, sampleHidden, sampleInner = 6, 136, 160
)

// writeSample fills a folder with one layer of a small Qwen3-MoE, for running with no model at hand.
func writeSample(folder string) error {
	config := `{"model_type": "qwen3_moe", "num_experts_per_tok": 2, "norm_topk_prob": true}`
	return errors.Join(
		os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o666),
		writeSafetensors(filepath.Join(folder, "model.safetensors"), sampleTensors()))
}

func sampleTensors() []tensor {
	random := rand.New(rand.NewPCG(0, 0))
	router := tensor{sampleLayer + ".gate.weight", "BF16", []int{sampleExperts, sampleHidden}, nil}
	for _, value := range normal(random, sampleExperts*sampleHidden) {
		router.data = binary.LittleEndian.AppendUint16(router.data, uint16(math.Float32bits(value/8)>>16))
	}
	tensors := []tensor{router}
	for i := range sampleExperts {
		tensors = append(tensors, sampleExpert(random, fmt.Sprintf("%s.experts.%d", sampleLayer, i), sampleInner)...)
	}
	return tensors
}

func sampleExpert(random *rand.Rand, name string, inner int) []tensor {
	return slices.Concat(
		sampleWeight(random, name+".gate_proj.weight", inner, sampleHidden),
		sampleWeight(random, name+".up_proj.weight", inner, sampleHidden),
		sampleWeight(random, name+".down_proj.weight", sampleHidden, inner))
}

func sampleWeight(random *rand.Rand, name string, rows, cols int) []tensor {
	codes := make([]byte, rows*cols)
	for i := range codes {
		codes[i] = byte(random.IntN(0x7f) | random.IntN(2)<<7) // any but NaN
	}
	return []tensor{{name, "F8_E4M3", []int{rows, cols}, codes}, sampleScales(random, name+"_scale_inv", tiles(rows), tiles(cols))}
}

func sampleScales(random *rand.Rand, name string, rows, cols int) tensor {
	scales := tensor{name, "F32", []int{rows, cols}, nil}
	for range rows * cols {
		scales.data = binary.LittleEndian.AppendUint32(scales.data, math.Float32bits((0.5+random.Float32())/1024))
	}
	return scales
}

func writeSafetensors(path string, tensors []tensor) error {
	entries := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	var data []byte
	for _, t := range tensors {
		entries[t.name] = entry{t.dtype, t.shape, [2]int64{int64(len(data)), int64(len(data) + len(t.data))}}
		data = append(data, t.data...)
	}
	text, err := json.Marshal(entries)
	if err != nil {
		return err
	}
	return os.WriteFile(path, slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data), 0o666)
}

func normal(random *rand.Rand, count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}
