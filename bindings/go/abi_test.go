package fp8rt

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

var constants = map[string]any{
	"VERSION_MAJOR": 1, "OK": 0,
	"INVALID": ErrInvalid, "UNSUPPORTED": ErrUnsupported, "OUT_OF_MEMORY": ErrOutOfMemory,
	"UNAVAILABLE": ErrUnavailable, "COMPILE_FAILED": ErrCompileFailed, "DEVICE_FAILED": ErrDeviceFailed,
	"FILE_FAILED": ErrFileFailed, "CANCELLED": ErrCanceled, "INTERNAL": ErrInternal,
	"LOG_WARNING": logWarning, "LOG_INFO": logInfo, "LOG_DEBUG": logDebug,
	"FLOAT32": Float32, "FLOAT16": Float16, "BFLOAT16": BFloat16, "UINT8": Uint8, "INT32": Int32, "INT64": Int64,
	"E4M3FN": E4M3FN, "E5M2": E5M2, "E4M3FNUZ": E4M3FNUZ, "E5M2FNUZ": E5M2FNUZ, "E8M0FNU": E8M0FNU,
	"BLOCK_TENSOR": BlockTensor, "BLOCK_ROW": BlockRow, "BLOCK_COLUMN": BlockColumn,
	"BLOCK_1X128": Block1x128, "BLOCK_128X1": Block128x1, "BLOCK_128X128": Block128x128,
	"BLOCK_1X32": Block1x32, "BLOCK_32X1": Block32x1,
	"LAYOUT_STRIDED": Strided, "LAYOUT_ROW_MAJOR": RowMajor, "LAYOUT_COLUMN_MAJOR": ColumnMajor,
	"LAYOUT_BROADCAST": Broadcast,
	"SCALING_DYNAMIC":  Dynamic, "SCALING_DELAYED": Delayed, "SCALING_STATIC": Static,
	"ALGORITHM_MAX": AlgorithmMax, "ALGORITHM_MOST_RECENT": AlgorithmMostRecent,
	"OVERFLOW_SATURATE": OverflowSaturate, "OVERFLOW_NAN": OverflowNaN,
	"STATE_SCALE": StateScale, "STATE_MULTIPLIER": StateMultiplier, "STATE_PENDING": StatePending,
	"STATE_FROZEN": StateFrozen, "STATE_HISTORY": StateHistory,
	"RECIPE_TENSOR": RecipeTensor, "RECIPE_ROW": RecipeRow, "RECIPE_BLOCK": RecipeBlock, "RECIPE_MX": RecipeMX,
	"NORM_RMS": RMSNorm, "NORM_LAYER": LayerNorm,
	"ACTIVATION_SILU": SiLU, "ACTIVATION_GELU": GELU, "ACTIVATION_GELU_TANH": GELUTanh,
	"ACTIVATION_RELU": ReLU, "ACTIVATION_RELU_SQUARED": ReLUSquared,
	"SPACE_DEFAULT": SpaceDefault, "SPACE_EXHAUSTIVE": SpaceExhaustive,
	"CACHE_KERNELS": CacheKernels, "CACHE_TUNING": CacheTuning,
}

// structs returns the Go types of the C structs, by their C names. A test cannot import "C".
func structs() map[string]reflect.Type {
	types := []reflect.Type{
		reflect.TypeOf(records{}.failure),
		reflect.TypeOf(fp8rtGoTuneStep).In(1).Elem(),
		reflect.TypeOf(fp8rtGoCacheEntry).In(1).Elem(),
	}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[arguments]()) {
		types = append(types, field.Type)
	}
	named := map[string]reflect.Type{}
	for _, typ := range types {
		named[strings.TrimPrefix(typ.Name(), "_Ctype_struct_")] = typ
	}
	return named
}

// declared returns what pattern's group matches in the header, outside comments.
func declared(t *testing.T, pattern string) (names []string) {
	header := must(os.ReadFile(inCheckout(t, "include/fp8rt.h")))(t)
	code := regexp.MustCompile(`(?s)/\*.*?\*/`).ReplaceAllString(string(header), "")
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(code, -1) {
		names = append(names, match[1])
	}
	if len(names) == 0 {
		t.Fatalf("nothing in the header matches %s", pattern)
	}
	return names
}

func TestABISizesOffsetsAndConstants(t *testing.T) {
	var program strings.Builder
	assert := func(format string, args ...any) {
		fmt.Fprintf(&program, "_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	for _, name := range declared(t, `FP8RT_(\w+) =`) {
		if value, ok := constants[name]; ok {
			assert("FP8RT_%s == %d", name, value)
		} else if !strings.HasPrefix(name, "VERSION_") {
			t.Errorf("FP8RT_%s has no Go constant", name)
		}
	}
	for _, name := range declared(t, `typedef struct (\w+) \{`) {
		typ, ok := structs()[name]
		if !ok {
			t.Fatalf("%s has no Go type", name)
		}
		assert("sizeof(%s) == %d", name, typ.Size())
		for _, field := range reflect.VisibleFields(typ) {
			assert("offsetof(%s, %s) == %d", name, field.Name, field.Offset)
			assert("sizeof(((%s*)0)->%s) == %d", name, field.Name, field.Type.Size())
		}
	}
	compiler := exec.Command("cc", "-fsyntax-only", "-include", inCheckout(t, "include/fp8rt.h"), "-xc", "-")
	compiler.Stdin = strings.NewReader(program.String())
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestABIEveryFunctionAndFieldIsUsed(t *testing.T) {
	var source string
	for _, path := range must(filepath.Glob(inCheckout(t, "bindings/go/*.go")))(t) {
		if !strings.HasSuffix(path, "_test.go") {
			source += string(must(os.ReadFile(path))(t))
		}
	}
	source = regexp.MustCompile(`//.*`).ReplaceAllString(source, "")
	for _, name := range declared(t, `(fp8rt_\w+)\(`) {
		if !strings.Contains(source, "C."+name+"(") {
			t.Errorf("nothing calls %s", name)
		}
	}
	for _, name := range declared(t, `(?m)^  [\w *]+ (\w+)(?:\[\d+\])?;`) {
		if name != "reserved" && !strings.Contains(source, "."+name) && !strings.Contains(source, "\t"+name+":") {
			t.Errorf("nothing reads or writes the field %s", name)
		}
	}
}

func TestABIVersion(t *testing.T) {
	major, minor, patch := Version()
	wantSlice(t, "the version", strings.Fields(fmt.Sprint(major, minor, patch)),
		declared(t, `FP8RT_VERSION_\w+ = (\d+)`)...)
}
