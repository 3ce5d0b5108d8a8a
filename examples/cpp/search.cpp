// Calibrates a vector search, serves it in FP8 from a graph, and checks its answers against float32
// on the host. index.hpp has the calls to fp8rt. $FP8RT_DEVICE chooses the device.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "index.hpp"

namespace {

using Floats = std::vector<float>;

constexpr int kCalibrationBatches = 4;
constexpr int kServedBatches = 8;

// Rounding to e4m3 costs under 3%, and four independent roundings cost twice that.
constexpr double kTolerance = 0.06;

/// Uniform in [-1, 1), and the same with every standard library.
float random_value() {
  static std::uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return static_cast<float>(state >> 40) * 0x1p-23F - 1;
}

Floats random_matrix(std::int64_t rows, std::int64_t cols) {
  Floats values(static_cast<std::size_t>(rows * cols));
  std::ranges::generate(values, random_value);
  return values;
}

/// Each query is a noisy copy of one document's features.
Floats draw_queries(const Floats& corpus) {
  Floats queries;
  for (int query = 0; query < kBatch; ++query) {
    const auto document = static_cast<std::size_t>((random_value() + 1) / 2 * (kDocuments - 1));
    for (const float feature : std::span(corpus).subspan(document * kFeatures, kFeatures)) {
      queries.push_back(feature + 0.5F * random_value());
    }
  }
  return queries;
}

/// a @ b^T on the host, for rows of `depth` values.
Floats product(const Floats& a, const Floats& b, std::int64_t depth) {
  Floats out;
  for (const float* row = a.data(); row != a.data() + a.size(); row += depth) {
    for (const float* other = b.data(); other != b.data() + b.size(); other += depth) {
      out.push_back(std::inner_product(row, row + depth, other, 0.0F));
    }
  }
  return out;
}

std::ptrdiff_t best_document(const Floats& scores, int query) {
  const auto row = scores.begin() + query * kDocuments;
  return std::max_element(row, row + kDocuments) - row;
}

double relative_error(const Floats& actual, const Floats& expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

bool serve_and_check() {
  const auto log = [](fp8rt::LogLevel, std::string_view message) {
    std::printf("fp8rt: %s\n", std::string(message).c_str());
  };
  const fp8rt::Context context({.log = log});
  const fp8rt::ContextInfo info = context.info();
  std::printf("Device: %s (%s)\n", info.device.c_str(), info.name.c_str());

  const Floats corpus = random_matrix(kDocuments, kFeatures);
  const Floats projection = random_matrix(kEmbedding, kFeatures);
  const Floats documents = product(corpus, projection, kFeatures);
  Index index(context, projection, documents);

  std::vector<Floats> samples(kCalibrationBatches);
  for (Floats& sample : samples) sample = draw_queries(corpus);
  const Scales scales = index.calibrate(context, samples);
  std::printf("Scales: %g for queries, %g for embeddings\n\n", scales.queries, scales.embeddings);
  index.start_serving(context, scales);

  bool agrees = true;
  std::printf("batch  error of scores  same best document\n");
  for (int batch = 1; batch <= kServedBatches; ++batch) {
    const Floats queries = draw_queries(corpus);
    const Floats scores = index.search(queries);
    const Floats expected = product(product(queries, projection, kFeatures), documents, kEmbedding);
    int same = 0;
    for (int query = 0; query < kBatch; ++query) {
      same += best_document(scores, query) == best_document(expected, query);
    }
    const double error = relative_error(scores, expected);
    std::printf("%5d  %14.1f%%  %12d of %d\n", batch, 100 * error, same, int{kBatch});
    agrees = agrees && error <= kTolerance && same == kBatch;
  }
  std::printf("\nFP8 %s with float32.\n", agrees ? "agrees" : "DOES NOT agree");
  return agrees;
}

}  // namespace

int main() {
  try {
    return serve_and_check() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
