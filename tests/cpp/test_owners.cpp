// Ownership, errors, mixing with C, and what a call costs.
#include <array>
#include <cstdlib>
#include <new>

#include "support.hpp"

namespace {

thread_local std::int64_t allocations = 0;
thread_local std::int64_t frees = 0;

template <class... Owners>
constexpr bool kMoveOnly =
    ((std::is_nothrow_move_constructible_v<Owners> && std::is_nothrow_move_assignable_v<Owners> &&
      !std::is_copy_constructible_v<Owners> && !std::is_copy_assignable_v<Owners>) &&
     ...);
static_assert(kMoveOnly<Context, Tensor, Scaler, Group, Stream, Event, Graph, Plan>);

static_assert(std::convertible_to<const Tensor&, TensorIn> &&
              std::convertible_to<Tensor, TensorOut>);
static_assert(!std::convertible_to<const Tensor&, TensorOut>);
static_assert(!std::convertible_to<Scaler&, TensorIn>);
static_assert(std::convertible_to<CUstream_st*, StreamRef>);
static_assert(!std::convertible_to<fp8rt_stream*, StreamRef>, "its address is not its value");
static_assert(std::convertible_to<void*, Address> && std::convertible_to<const float*, Address> &&
              std::convertible_to<struct Incomplete*, Address>);
static_assert(!std::convertible_to<fp8rt_tensor*, Address> &&
              !std::convertible_to<const fp8rt_scaler*, Address> &&
              !std::convertible_to<Tensor*, Address> &&
              !std::convertible_to<const Scaler*, Address>);

template <class Element>
constexpr bool kGroupsRangeOf =
    std::constructible_from<Group, Context&,
                            std::ranges::transform_view<std::span<int>, Element (*)(int)>>;
static_assert(kGroupsRangeOf<Scaler&> && kGroupsRangeOf<fp8rt_scaler*> && !kGroupsRangeOf<Scaler>);

static_assert(HostRange<const Floats&> && !WritableHostRange<const Floats&>);
static_assert(!HostRange<std::vector<Floats>>);

template <class T>
T moved_from(T owner) {
  const T thief = std::move(owner);
  return owner;  // NOLINT(bugprone-use-after-move): that is the state under test.
}

void an_error_has_the_librarys_status_and_text() {
  assert_refused(matmul(fp8(2, 3), fp8(4, 5), floats(2, 5)), "invalid: fp8rt_matmul: a is 2x3");
  assert_refused(matmul(fp8(2, 3, Block::column), fp8(3, 5), floats(2, 5)), "unsupported: ");
  assert_refused(Context({.device = "abacus"}), "abacus");
}

void text_is_not_cut_at_a_nul() {
  const std::string cut("cpu\0:1", 6);
  assert_refused(Context({.device = cut}), "invalid: device has a NUL at byte 3");
  assert_refused(Context({.offline_architecture = cut}), "offline_architecture has a NUL");
  assert_refused(Context({.cache_dir = cut}), "cache_dir has a NUL");
  assert_refused(describe_system({.compiler_path = cut}), "compiler_path has a NUL");
  assert_refused(device().compile(std::array{cut}), "lines has a NUL");
  assert_refused(cache_entries(cut), "cache_dir has a NUL");
  assert_refused(clear_cache(CachePart::kernels, cut), "cache_dir has a NUL");
}

void an_empty_owner_throws() {
  const Context context = moved_from(Context({.device = "cpu"}));
  assert_false(static_cast<bool>(context));
  assert_refused(Stream(context), "invalid: this fp8rt::Context is empty");
  assert_refused(moved_from(floats(1, 1)).upload(Floats{1}), "Tensor is empty");
  assert_refused(moved_from(Scaler(device(), {})).save(), "Scaler is empty");
  assert_refused(moved_from(Group(device(), {})).update(), "Group is empty");
  assert_refused(moved_from(Event(device())).record(), "Event is empty");
  assert_refused(Graph().launch(), "Graph is empty");
}

void an_empty_owner_is_not_an_argument_left_out() {
  assert_refused(MatmulOptions{.bias = moved_from(floats(1, 1))}, "Tensor is empty");
  assert_refused(LinearOptions{.input_scaler = Scaler()}, "Scaler is empty");
  assert_refused(Run{.stream = moved_from(Stream(device()))}, "Stream is empty");
  assert_refused(Run{.plan = moved_from(Plan(device()))}, "Plan is empty");
}

void each_handle_is_destroyed_once() {
  const Context cpu({.device = "cpu"});
  const auto use = [&] {
    Tensor first(cpu, {.rows = 1, .cols = 1});
    Tensor& alias = first;
    first = std::move(alias);
    assert_int_equal(first.desc().rows, 1);
    first = Tensor(cpu, {.rows = 2, .cols = 1});
    const Tensor adopted(first.release(), Ownership::adopt);
    assert_null(first.get());
    assert_int_equal(Tensor(adopted.get(), Ownership::borrow).desc().rows, 2);
    assert_int_equal(adopted.desc().rows, 2);

    const Stream stream(cpu);
    const Group group(cpu, {Scaler(cpu, {})});
    const Graph graph = Graph::record(cpu, stream, [] {});
    const Event event(cpu);
    const Plan plan(Context({.device = "cpu"}));
  };
  use();  // The library's tables grow the first time.
  const std::int64_t live = allocations - frees;
  use();
  assert_int_equal(allocations - frees, live);
}

void handles_from_c_are_arguments() {
  const Tensor x = floats(1, 2, {3, -5});
  fp8rt_tensor* view = nullptr;
  assert_int_equal(fp8rt_tensor_view_transposed(x.get(), &view, nullptr), FP8RT_OK);
  Tensor largest = floats(1, 1);
  amax(view, Block::tensor, largest.get());
  fp8rt_tensor_destroy(view);
  assert_true(holds(largest, {5}));
}

void a_view_outlives_its_source_and_context() {
  Tensor view;
  {
    Tensor source(Context({.device = "cpu"}), {.rows = 3, .cols = 2});
    source.upload(std::array{1.F, 2.F, 3.F, 4.F, 5.F, 6.F});
    view = source.row_range(1, 2).transposed();
  }
  assert_true(holds(view, {3, 5, 4, 6}));
}

void transfers_check_the_hosts_elements() {
  Tensor x = floats(2, 2);
  const float matrix[2][2] = {{1, 2}, {3, 4}};
  x.upload(matrix);
  Floats longer(5);
  x.download(std::span(longer).subspan(1));
  assert_true((longer == Floats{0, 1, 2, 3, 4}));

  assert_refused(x.upload(longer), "bytes is 20");
  assert_refused(x.upload(std::array{1.0, 2.0}), "64 bits wide and the tensor's 32");
  assert_refused(x.upload(std::array{1, 2, 3, 4}), "signed integers");
  assert_refused(x.to_vector<int>(), "signed integers");
  assert_int_equal(x.to_vector<std::uint32_t>()[0], 0x3F800000);
  assert_refused(fp8(2, 2).to_vector<float>(), "32 bits wide and the tensor's 8");
}

void a_call_allocates_no_more_than_in_c() {
  Scaler scaler(device(), {});
  const Tensor x = floats(1, 2, {1, 2});
  const Tensor bias = floats(1, 1, {1});
  Tensor q = fp8(1, 2);
  const Tensor q_t = q.transposed();
  Tensor y = floats(1, 1);
  const auto allocations_of = [](auto calls) {
    calls();
    const std::int64_t before = allocations;
    calls();
    return allocations - before;
  };
  const std::int64_t in_cpp = allocations_of([&] {
    quantize(scaler, x, q);
    matmul(q, q_t, y, {.bias = bias});
  });
  const std::int64_t in_c = allocations_of([&] {
    auto options = detail::blank<fp8rt_matmul_options>();
    options.bias = bias.get();
    assert_false(
        fp8rt_quantize(scaler.get(), x.get(), q.get(), nullptr, nullptr, nullptr, nullptr));
    assert_false(fp8rt_matmul(q.get(), q_t.get(), y.get(), &options, nullptr, nullptr));
  });
  assert_int_equal(in_cpp, in_c);
  assert_true(allocations > 0);
}

}  // namespace

// These serve the library too.
void* operator new(std::size_t size, const std::nothrow_t&) noexcept {
  ++allocations;
  return std::malloc(size);
}

void* operator new(std::size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept {
  if (memory) ++frees;
  std::free(memory);
}

void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }

int test_owners() {
  const CMUnitTest tests[] = {TEST(an_error_has_the_librarys_status_and_text),
                              TEST(text_is_not_cut_at_a_nul),
                              TEST(an_empty_owner_throws),
                              TEST(an_empty_owner_is_not_an_argument_left_out),
                              TEST(each_handle_is_destroyed_once),
                              TEST(handles_from_c_are_arguments),
                              TEST(a_view_outlives_its_source_and_context),
                              TEST(transfers_check_the_hosts_elements),
                              TEST(a_call_allocates_no_more_than_in_c)};
  return cmocka_run_group_tests_name("owners", tests, nullptr, nullptr);
}
