package fp8rt

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestDescriptions(t *testing.T) {
	info := must(must(NewContext(&ContextOptions{Device: "cpu", CPUThreads: 1}))(t).Describe())(t)
	if info.Device != "cpu" || info.Processors != 1 || info.Architecture == "" || info.MemoryBytes <= 0 {
		t.Errorf("the CPU is %+v", info)
	}
	offline := must(NewContext(&ContextOptions{OfflineArchitecture: "gfx942"}))(t)
	wantEqual(t, "gfx942's formats", must(offline.NativeFormats())(t), Formats{E4M3FNUZ, E5M2FNUZ, true})

	dir := privateFolder(t)
	if report := must(DescribeSystem(&ContextOptions{CacheDir: dir}))(t); !strings.Contains(report, dir) {
		t.Errorf("the report does not name the cache:\n%s", report)
	}
	wantError(t, errorOf(NewContext(&ContextOptions{Device: "cuda:999"})), ErrUnavailable, "")
}

// Most have no effect that shows without a GPU, so this reads what C is given.
func TestEachContextOptionSetsItsOwnField(t *testing.T) {
	for field, options := range map[string]ContextOptions{
		"device":               {Device: "cpu"},
		"offline_architecture": {OfflineArchitecture: "sm_90"},
		"compiler_path":        {CompilerPath: "folder"},
		"cache_dir":            {CacheDir: "folder"},
		"cache_limit_bytes":    {CacheLimitBytes: 1 << 40},
		"bake_cache":           {BakeCache: true},
		"cpu_threads":          {CPUThreads: 3},
		"max_multiprocessors":  {MaxMultiprocessors: 3},
		"ignore_tuning":        {IgnoreTuning: true},
		"check_addresses":      {CheckAddresses: true},
		"batch_invariant":      {BatchInvariant: true},
		"exclusive_device":     {ExclusiveDevice: true},
	} {
		c := begin("a test")
		c.setContextOptions(&options)
		given := reflect.ValueOf(c.contextOptions)
		var set []string
		for i := range given.NumField() {
			if !given.Field(i).IsZero() {
				set = append(set, given.Type().Field(i).Name)
			}
		}
		wantSlice(t, "what is set", set, "struct_size", field)
		c.end()
	}
}

func TestContextOptionsTakeEffect(t *testing.T) {
	limited := must(NewContext(&ContextOptions{OfflineArchitecture: "sm_90", MaxMultiprocessors: 7}))(t)
	wantEqual(t, "the multiprocessors", must(limited.Describe())(t).Processors, 7)

	f := fixture{must(NewContext(&ContextOptions{CheckAddresses: true}))(t), t}
	stray := must(f.WrapTensor(TensorDesc{DType: Float32, Rows: 1, Cols: 1, Address: 256}))(t)
	wantError(t, Copy(Run{}, stray, f.zeros(1, 1)), ErrInvalid, "x has address 0x100")
}

// privateFolder returns one that a cache trusts, whatever the umask.
func privateFolder(t *testing.T) string {
	dir := t.TempDir()
	check(t, os.Chmod(dir, 0o700))
	return dir
}

// A panickyLog records each message's level, and then panics.
type panickyLog struct {
	slog.Handler
	least  slog.Level
	levels chan slog.Level
}

func (l panickyLog) Enabled(_ context.Context, level slog.Level) bool { return level >= l.least }

func (l panickyLog) Handle(_ context.Context, record slog.Record) error {
	if strings.HasPrefix(record.Message, "compiled ") || record.Level != slog.LevelInfo {
		l.levels <- record.Level
	}
	panic("a faulty handler")
}

func (l panickyLog) drain() (levels []slog.Level) {
	for len(l.levels) > 0 {
		levels = append(levels, <-l.levels)
	}
	return levels
}

func offlineWithLog(t *testing.T, dir string, least slog.Level) (fixture, panickyLog) {
	log := panickyLog{least: least, levels: make(chan slog.Level, 100)}
	options := &ContextOptions{OfflineArchitecture: "sm_90", CacheDir: dir, Logger: slog.New(log)}
	return fixture{must(NewContext(options))(t), t}, log
}

func skipWithoutCompiler(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, ErrUnavailable) && os.Getenv("FP8RT_NVRTC") == "" {
		t.Skip("there is no NVRTC")
	}
	check(t, err)
}

func TestCompileFillsTheCache(t *testing.T) {
	dir := privateFolder(t)
	f, log := offlineWithLog(t, dir, slog.LevelInfo)
	kernels := must(f.Kernels(SpaceDefault))(t)
	kernel := kernels[slices.IndexFunc(kernels, func(line string) bool { return strings.HasPrefix(line, "copy") })]
	check(t, f.Compile())
	skipWithoutCompiler(t, f.Compile(kernel))
	wantSlice(t, "the log", log.drain(), slog.LevelInfo)
	wantEqual(t, "the compiles", must(f.Describe())(t).KernelsCompiled, 1)

	check(t, ClearCache(dir, CacheTuning))
	entries := must(CacheEntries(dir))(t)
	if len(entries) != 1 {
		t.Fatalf("the cache holds %+v", entries)
	}
	got := entries[0]
	size := must(os.Stat(got.Path))(t).Size()
	wantEqual(t, "the entry", got, CacheEntry{CacheKernels, got.Path, size, kernel, "sm_90", got.Compiler, ""})

	check(t, os.Truncate(got.Path, size/2))
	if must(CacheEntries(dir))(t)[0].Damage == "" {
		t.Error("half a file is not reported as damaged")
	}
	check(t, ClearCache(dir, CacheKernels))
	wantSlice(t, "the cleared cache", must(CacheEntries(dir))(t))
}

func TestLoggerOutlivesItsContext(t *testing.T) {
	f, log := offlineWithLog(t, os.DevNull, slog.LevelDebug)
	s, plan := must(f.WrapScaler(delayed, 0))(t), must(f.NewPlan())(t)
	f.Close()
	check(t, s.Update(Run{Plan: plan}, nil))
	skipWithoutCompiler(t, plan.Prepare())
	levels := log.drain()
	slices.Sort(levels)
	wantSlice(t, "the log's levels", slices.Compact(levels), slog.LevelDebug, slog.LevelInfo, slog.LevelWarn)
}
