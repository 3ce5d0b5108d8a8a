package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"strings"
)

// A router chooses each token's experts. It is small, and runs on the host.
type router struct {
	config
	weight     [][]float32 // a row for each expert
	bias       []float32   // DeepSeek-V3's, which sways the choice and not the weights; or nil
	sharedGate []float32   // Qwen's, which weights the shared expert; or nil
}

// A config is what a model's config.json says about its MoE layers.
type config struct {
	TopK       int     `json:"num_experts_per_tok"`
	Normalize  bool    `json:"norm_topk_prob"`
	Scoring    string  `json:"scoring_func"`
	Factor     float64 `json:"routed_scaling_factor"`
	Groups     int     `json:"n_group"`
	TopGroups  int     `json:"topk_group"`
	Method     string  `json:"topk_method"`
	Activation string  `json:"hidden_act"`
	Model      string  `json:"model_type"`
}

func (c *checkpoint) router(layer string, topK int) (r router, err error) {
	if r.weight, err = c.rows(layer + ".gate"); err != nil {
		return r, err
	}
	experts := len(r.weight)
	// Without a config.json, these are Qwen3-MoE's, or Mixtral's under its names.
	r.config = config{TopK: min(8, experts), Normalize: true, Scoring: "softmax", Factor: 1, Activation: "silu"}
	if strings.HasSuffix(layer, ".block_sparse_moe") {
		r.TopK = min(2, experts)
	}
	for _, name := range []string{layer + ".gate.e_score_correction_bias", layer + ".e_score_correction_bias"} {
		if !c.has(name) {
			continue
		}
		if r.bias, _, err = c.floats(name); err != nil {
			return r, err
		}
		if r.Scoring = "sigmoid"; len(r.bias) != experts {
			return r, fmt.Errorf("%s has %d values, but the router has %d experts", name, len(r.bias), experts)
		}
	}
	if name := layer + ".shared_expert_gate"; c.has(name + ".weight") {
		rows, err := c.rows(name)
		if err != nil {
			return r, err
		}
		if r.sharedGate = rows[0]; len(rows) != 1 || len(rows[0]) != len(r.weight[0]) {
			return r, fmt.Errorf("%s.weight has shape [%d %d], but must have [1 %d]", name, len(rows), len(rows[0]), len(r.weight[0]))
		}
	}

	// A multimodal model keeps the same fields in text_config.
	path, file := filepath.Join(c.folder, "config.json"), struct {
		*config
		Text *config `json:"text_config"`
	}{&r.config, &r.config}
	if err := readJSON(path, &file); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return r, err
	}
	r.TopK = cmp.Or(topK, r.TopK)
	if r.Groups <= 1 || r.Method == "greedy" {
		r.Groups, r.TopGroups = 1, 1
	}
	switch {
	case r.Activation != "silu" && r.Activation != "swish":
		return r, fmt.Errorf("%s: hidden_act is %q, but must be silu", path, r.Activation)
	case r.Scoring != "softmax" && r.Scoring != "sigmoid":
		return r, fmt.Errorf("%s: scoring_func is %q, but must be softmax or sigmoid", path, r.Scoring)
	case r.Model == "phimoe":
		return r, fmt.Errorf("%s: phimoe routes by SparseMixer, and not by the top k scores", path)
	case experts%r.Groups != 0 || r.TopGroups < 1 || r.TopGroups > r.Groups:
		return r, fmt.Errorf("%s: n_group is %d and topk_group %d, but %s.gate.weight has %d experts", path, r.Groups, r.TopGroups, layer, experts)
	}
	if most := experts / r.Groups * r.TopGroups; r.TopK < 1 || r.TopK > most {
		return r, fmt.Errorf("num_experts_per_tok or -top-k is %d, but %s.gate.weight allows 1 to %d", r.TopK, layer, most)
	}
	return r, nil
}

// route returns one token's experts, and their weights.
func (r *router) route(x []float32) (ids []int32, weights []float32) {
	scores := r.scores(x)
	merits := slices.Clone(scores)
	for i, bias := range r.bias {
		merits[i] += float64(bias)
	}
	r.keepBestGroups(merits)
	chosen, sum := ranking(merits)[:r.TopK], 1e-20
	for _, id := range chosen {
		sum += scores[id]
	}
	if !r.Normalize {
		sum = 1
	}
	for _, id := range chosen {
		ids, weights = append(ids, int32(id)), append(weights, float32(r.Factor*scores[id]/sum))
	}
	return ids, weights
}

func (r *router) sharedWeight(x []float32) float32 {
	if r.sharedGate == nil {
		return 1
	}
	return float32(sigmoid(dot(r.sharedGate, x)))
}

func (r *router) scores(x []float32) []float64 {
	scores := make([]float64, len(r.weight))
	for i, row := range r.weight {
		scores[i] = dot(row, x)
	}
	largest, sum := slices.Max(scores), 0.0
	for _, logit := range scores {
		sum += math.Exp(logit - largest)
	}
	for i, logit := range scores {
		if r.Scoring == "sigmoid" {
			scores[i] = sigmoid(logit)
		} else {
			scores[i] = math.Exp(logit-largest) / sum
		}
	}
	return scores
}

// keepBestGroups is DeepSeek's limit on how many groups of experts a token visits. V2 rates a group
// by its best expert, and V3 by its best two.
func (r *router) keepBestGroups(merits []float64) {
	groups := slices.Collect(slices.Chunk(merits, len(merits)/r.Groups))
	ratings := make([]float64, len(groups))
	for g, group := range groups {
		best := ranking(group)
		if ratings[g] = group[best[0]]; r.bias != nil && len(best) > 1 {
			ratings[g] += group[best[1]]
		}
	}
	for _, g := range ranking(ratings)[r.TopGroups:] {
		for i := range groups[g] {
			groups[g][i] = math.Inf(-1)
		}
	}
}

// ranking returns the indices of values, from the largest down.
func ranking(values []float64) []int {
	order := make([]int, len(values))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(values[b], values[a]) })
	return order
}

func dot(a, b []float32) (sum float64) {
	for i := range a {
		sum += float64(a[i]) * float64(b[i])
	}
	return sum
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }
