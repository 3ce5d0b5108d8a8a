// A vector search in FP8. A query is projected to an embedding, which is scored against every
// document's:
//
//     scores = (queries @ projection^T) @ documents^T
#pragma once

#include <cstdint>
#include <fp8rt.hpp>
#include <span>
#include <vector>

constexpr std::int64_t kFeatures = 300;
constexpr std::int64_t kEmbedding = 100;
constexpr std::int64_t kDocuments = 1001;
constexpr std::int64_t kBatch = 24;

/// Static scales need no pass over the data for an amax.
struct Scales {
  float queries = 0;
  float embeddings = 0;
};

/// The weights, with a scale for each row, and the memory for one batch of queries.
class Index {
 public:
  Index(const fp8rt::Context& context, std::span<const float> projection,
        std::span<const float> documents)
      : format_(context.native_formats().e4m3),
        stream_(context),
        projection_t_(quantized_rows(context, projection, kEmbedding, kFeatures).transposed()),
        documents_t_(quantized_rows(context, documents, kDocuments, kEmbedding).transposed()),
        queries_(context, {.rows = kBatch, .cols = kFeatures}),
        fp8_queries_(context, {.dtype = format_, .rows = kBatch, .cols = kFeatures}),
        fp8_embeddings_(context, {.dtype = format_, .rows = kBatch, .cols = kEmbedding}),
        scores_(context, {.rows = kBatch, .cols = kDocuments}) {}

  /// Runs sample batches under delayed scalers, which record the largest value that they see. The
  /// margin leaves room for values twice as large.
  Scales calibrate(const fp8rt::Context& context, std::span<const std::vector<float>> batches) {
    const fp8rt::ScalerDesc observer{
        .scaling = fp8rt::Scaling::delayed, .format = format_, .margin = 1, .history = 1};
    fp8rt::Scaler queries(context, observer);
    fp8rt::Scaler embeddings(context, observer);
    for (const std::vector<float>& batch : batches) {
      queries_.upload(batch, on_stream());
      score(queries, embeddings, on_stream());
    }
    fp8rt::Group(context, {queries, embeddings}).update({}, on_stream());
    return {.queries = scale_of(queries), .embeddings = scale_of(embeddings)};
  }

  /// Compiles the kernels and records the calls, so that a search is one launch.
  void start_serving(const fp8rt::Context& context, Scales scales) {
    const auto fixed = [&](float scale) {
      return fp8rt::Scaler(context,
                           {.scaling = fp8rt::Scaling::static_, .format = format_, .scale = scale});
    };
    // The graph keeps their memory alive.
    fp8rt::Scaler queries = fixed(scales.queries);
    fp8rt::Scaler embeddings = fixed(scales.embeddings);

    fp8rt::Plan plan(context);
    score(queries, embeddings, {.plan = plan});
    plan.prepare();
    graph_ =
        fp8rt::Graph::record(context, stream_, [&] { score(queries, embeddings, on_stream()); });
  }

  /// Gives [kBatch, kDocuments] scores.
  std::vector<float> search(std::span<const float> queries) {
    queries_.upload(queries, on_stream());
    graph_.launch(stream_);
    return scores_.to_vector<float>(on_stream());
  }

 private:
  fp8rt::Run on_stream() const { return {.stream = stream_}; }

  /// The first product writes FP8, which the second reads as it is.
  void score(fp8rt::Scaler& queries, fp8rt::Scaler& embeddings, const fp8rt::Run& run) {
    fp8rt::quantize(queries, queries_, fp8_queries_, {}, run);
    fp8rt::matmul(fp8_queries_, projection_t_, fp8_embeddings_, {.out_scaler = embeddings}, run);
    fp8rt::matmul(fp8_embeddings_, documents_t_, scores_, {}, run);
  }

  fp8rt::Tensor quantized_rows(const fp8rt::Context& context, std::span<const float> values,
                               std::int64_t rows, std::int64_t cols) const {
    fp8rt::Tensor original(context, {.rows = rows, .cols = cols});
    fp8rt::Tensor quantized(
        context, {.dtype = format_, .rows = rows, .cols = cols, .block = fp8rt::Block::row});
    original.upload(values, on_stream());
    fp8rt::quantize(fp8rt::Scaler(context, {.format = format_}), original, quantized, {},
                    on_stream());
    return quantized;
  }

  float scale_of(const fp8rt::Scaler& scaler) const {
    return scaler.state().to_vector<float>(on_stream())[fp8rt::state_index::scale];
  }

  fp8rt::DType format_;
  fp8rt::Stream stream_;
  fp8rt::Tensor projection_t_;
  fp8rt::Tensor documents_t_;
  fp8rt::Tensor queries_;
  fp8rt::Tensor fp8_queries_;
  fp8rt::Tensor fp8_embeddings_;
  fp8rt::Tensor scores_;
  fp8rt::Graph graph_;
};
