package fp8rt

// #include <fp8rt.h>
import "C"

import (
	"log/slog"
	"unsafe"
)

// Version returns the version of the C library that is loaded.
func Version() (major, minor, patch int) {
	version := int(C.fp8rt_version())
	return version / 10000, version / 100 % 100, version % 100
}

// A Context is one device with its kernels. The handles in one call must share a context.
type Context struct{ context *handle }

// ContextOptions configure a [Context]. A zero field means the default.
type ContextOptions struct {
	// Device is "cpu", "cuda", "cuda:N", "hip" or "hip:N". The default is $FP8RT_DEVICE, else the
	// first GPU, else the CPU. A GPU that is present but unusable is an error.
	Device string
	// OfflineArchitecture, such as "sm_90" in place of Device, makes a context that needs no GPU
	// and can only plan and compile.
	OfflineArchitecture string
	// CompilerPath is NVRTC's or hiprtc's library, or folders to search, separated by ':'.
	CompilerPath string

	CacheDir        string // default: $FP8RT_CACHE_DIR, else fp8rt in the user's cache folder
	CacheLimitBytes int64  // default: 1 GiB
	BakeCache       bool   // writes a cache that others can read, and never trims it

	CPUThreads         int  // the most that the CPU device uses
	MaxMultiprocessors int  // the most SMs that Hopper's matmul and cooperative launches occupy
	IgnoreTuning       bool // makes the same choices in every run
	CheckAddresses     bool // asks the driver whether each borrowed address is the device's
	BatchInvariant     bool // with row or 1x128 scales, a row's result has the same bits in any batch
	ExclusiveDevice    bool // nothing else runs on the GPU, so a cooperative launch may take all of it

	// Logger gets warnings, compiles (Info) and the compiler's reports (Debug), at the levels
	// that it enables when the context is made. Its handler must not call this package, and a
	// panic in it loses that message. Nil is silent.
	Logger *slog.Logger
}

// NewContext opens a device.
func NewContext(options *ContextOptions) (*Context, error) {
	c := begin("NewContext")
	defer c.end()
	user := c.setContextOptions(options)
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_context
	if err := c.check(C.fp8rt_context_create(&c.contextOptions, &made, &c.failure)); err != nil {
		freeUser(user)
		return nil, err
	}
	return &Context{newHandle(resource{pointer: unsafe.Pointer(made), destroy: func(p unsafe.Pointer) {
		C.fp8rt_context_destroy((*C.fp8rt_context)(p))
	}})}, nil
}

// Close releases the context. What was made from it goes on working.
func (ctx *Context) Close() error { return ctx.handle().close() }

// ContextInfo describes a context's device.
type ContextInfo struct {
	Device           string // "cpu", "cuda:0", "hip:0" or "offline"
	Architecture     string // "sm_90", "gfx942", or the CPU's instruction set
	Name             string // the model, as its maker names it
	Processors       int    // SMs or threads in use
	MemoryBytes      int64
	KernelsCompiled  int // by this context so far
	KernelsFromCache int // read from disk by this context so far
}

// Describe returns the device's properties and the context's counters.
func (ctx *Context) Describe() (ContextInfo, error) {
	c := begin("Context.Describe")
	defer c.end()
	self := c.context(ctx)
	if c.err != nil {
		return ContextInfo{}, c.err
	}
	info := &c.contextInfo
	info.struct_size = C.sizeof_fp8rt_context_info
	err := c.check(C.fp8rt_context_describe(self, info, &c.failure))
	return ContextInfo{
		Device:           C.GoString(&info.device[0]),
		Architecture:     C.GoString(&info.architecture[0]),
		Name:             C.GoString(&info.name[0]),
		Processors:       int(info.processors),
		MemoryBytes:      int64(info.memory_bytes),
		KernelsCompiled:  int(info.kernels_compiled),
		KernelsFromCache: int(info.kernels_from_cache),
	}, err
}

// Formats are the two FP8 formats that a device multiplies best. All four work on every device.
type Formats struct {
	E4M3, E5M2 DType
	InHardware bool // whether matmuls with tensor or row scales use FP8 instructions
}

// NativeFormats returns the device's best formats.
func (ctx *Context) NativeFormats() (Formats, error) {
	c := begin("Context.NativeFormats")
	defer c.end()
	self := c.context(ctx)
	if c.err != nil {
		return Formats{}, c.err
	}
	c.formats.struct_size = C.sizeof_fp8rt_formats
	err := c.check(C.fp8rt_context_native_formats(self, &c.formats, &c.failure))
	return Formats{DType(c.formats.e4m3), DType(c.formats.e5m2), c.formats.in_hardware != 0}, err
}

// DescribeSystem reports, for people, the devices, the libraries found or tried, and the cache.
func DescribeSystem(options *ContextOptions) (string, error) {
	c := begin("DescribeSystem")
	defer c.end()
	defer freeUser(c.setContextOptions(options))
	return c.text(func(buffer *C.char, capacity C.uint64_t, size *C.uint64_t) C.fp8rt_status {
		return C.fp8rt_system_describe(&c.contextOptions, buffer, capacity, size, &c.failure)
	})
}

// setContextOptions returns the logger's user argument, if it made one. The caller frees it, unless
// a context takes it.
func (c *call) setContextOptions(o *ContextOptions) unsafe.Pointer {
	if o == nil {
		o = &ContextOptions{}
	}
	if o.CacheLimitBytes < 0 {
		c.refuse(nil, "CacheLimitBytes is %d, but cannot be negative", o.CacheLimitBytes)
	}
	c.contextOptions = C.fp8rt_context_options{
		struct_size:          C.sizeof_fp8rt_context_options,
		device:               c.string("Device", o.Device),
		offline_architecture: c.string("OfflineArchitecture", o.OfflineArchitecture),
		cache_dir:            c.string("CacheDir", o.CacheDir),
		compiler_path:        c.string("CompilerPath", o.CompilerPath),
		cache_limit_bytes:    C.uint64_t(o.CacheLimitBytes),
		bake_cache:           cBool(o.BakeCache),
		cpu_threads:          c.int32("CPUThreads", o.CPUThreads),
		max_multiprocessors:  c.int32("MaxMultiprocessors", o.MaxMultiprocessors),
		ignore_tuning:        cBool(o.IgnoreTuning),
		check_addresses:      cBool(o.CheckAddresses),
		batch_invariant:      cBool(o.BatchInvariant),
		exclusive_device:     cBool(o.ExclusiveDevice),
	}
	if o.Logger != nil && c.err == nil {
		c.contextOptions.log_level = C.fp8rt_log_level(logLevel(o.Logger))
		c.contextOptions.log = logCallback
		c.contextOptions.log_user = newUser(o.Logger)
		c.contextOptions.log_release = releaseCallback
	}
	return c.contextOptions.log_user
}

func (ctx *Context) handle() *handle {
	if ctx == nil {
		return nil
	}
	return ctx.context
}

func (c *call) context(ctx *Context) *C.fp8rt_context {
	return (*C.fp8rt_context)(c.hold("the context", ctx.handle(), shared))
}
