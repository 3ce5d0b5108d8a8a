package fp8rt

// #include <stdlib.h>
// #include <fp8rt.h>
//
// void fp8rtGoLog(void*, fp8rt_log_level, char*);
// void fp8rtGoRelease(void*);
// int32_t fp8rtGoTuneStep(void*, fp8rt_tune_progress*);
// void fp8rtGoCacheEntry(void*, fp8rt_cache_entry*);
import "C"

import (
	"log/slog"
	"runtime/cgo"
	"unsafe"
)

// The functions that C calls. None may panic, which would skip the destructors of C++ frames.
var (
	logCallback     = C.fp8rt_log_fn(C.fp8rtGoLog)
	releaseCallback = C.fp8rt_release_fn(C.fp8rtGoRelease)
	tuneCallback    = C.fp8rt_tune_fn(C.fp8rtGoTuneStep)
	cacheCallback   = C.fp8rt_cache_fn(C.fp8rtGoCacheEntry)
)

// newUser returns a callback's user argument, which stands for value until freeUser. C may not
// keep a Go pointer, and Go may not hold an integer as a pointer, so this is a cell of C memory.
func newUser(value any) unsafe.Pointer {
	user := C.malloc(C.sizeof_uintptr_t)
	*(*cgo.Handle)(user) = cgo.NewHandle(value)
	return user
}

func userValue(user unsafe.Pointer) any { return (*cgo.Handle)(user).Value() }

func freeUser(user unsafe.Pointer) {
	if user != nil {
		(*cgo.Handle)(user).Delete()
		C.free(user)
	}
}

//export fp8rtGoLog
func fp8rtGoLog(user unsafe.Pointer, level C.fp8rt_log_level, message *C.char) {
	writeLog(userValue(user).(*slog.Logger), int32(level), C.GoString(message))
}

//export fp8rtGoRelease
func fp8rtGoRelease(user unsafe.Pointer) { freeUser(user) }

//export fp8rtGoTuneStep
func fp8rtGoTuneStep(user unsafe.Pointer, progress *C.fp8rt_tune_progress) C.int32_t {
	return cBool(userValue(user).(*search).step(TuneProgress{
		Done:    int(progress.done),
		Total:   int(progress.total),
		Config:  C.GoString(progress.config),
		Failure: C.GoString(progress.failure),
		Time:    duration(progress.seconds),
	}))
}

//export fp8rtGoCacheEntry
func fp8rtGoCacheEntry(user unsafe.Pointer, entry *C.fp8rt_cache_entry) {
	found := CacheEntry{
		Part:     CacheKernels,
		Bytes:    int64(entry.bytes),
		Path:     C.GoString(entry.path),
		Contents: C.GoString(entry.contents),
		Target:   C.GoString(entry.target),
		Compiler: C.GoString(entry.compiler),
		Damage:   C.GoString(entry.damage),
	}
	if entry.is_tuning != 0 {
		found.Part = CacheTuning
	}
	entries := userValue(user).(*[]CacheEntry)
	*entries = append(*entries, found)
}
