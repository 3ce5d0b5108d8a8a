package fp8rt

// #include <fp8rt.h>
import "C"

import "strings"

// Kernels lists every kernel of a space on the context's architecture, each as
// "family option=value ...". The CPU has none.
func (ctx *Context) Kernels(space Space) ([]string, error) {
	c := begin("Context.Kernels")
	defer c.end()
	self := c.context(ctx)
	return splitLines(c.text(func(buffer *C.char, capacity C.uint64_t, size *C.uint64_t) C.fp8rt_status {
		return C.fp8rt_kernels_list(self, C.fp8rt_space(space), buffer, capacity, size, &c.failure)
	}))
}

// Compile compiles some of [Context.Kernels] into the cache, in parallel.
func (ctx *Context) Compile(kernels ...string) error {
	c := begin("Context.Compile")
	defer c.end()
	self, lines := c.context(ctx), c.string("kernels", strings.Join(kernels, "\n"))
	if c.err != nil || lines == nil {
		return c.err
	}
	return c.check(C.fp8rt_kernels_compile(self, lines, &c.failure))
}

// A CachePart is one kind of file in a cache.
type CachePart int32

// The parts of a cache.
const (
	CacheKernels CachePart = 0
	CacheTuning  CachePart = 1
)

// A CacheEntry is one file of a cache. Of a damaged one, only the path may be known.
type CacheEntry struct {
	Part     CachePart
	Path     string
	Bytes    int64
	Contents string // the kernel's line, or the tuned problem and its winner
	Target   string // the architecture, or the GPU model that was tuned
	Compiler string
	Damage   string // what is wrong with the file, or ""
}

// CacheEntries reads and verifies every file of a cache. An empty dir is the default one.
func CacheEntries(dir string) ([]CacheEntry, error) {
	c := begin("CacheEntries")
	defer c.end()
	cDir := c.string("dir", dir)
	if c.err != nil {
		return nil, c.err
	}
	var entries []CacheEntry
	user := newUser(&entries)
	defer freeUser(user)
	if err := c.check(C.fp8rt_cache_visit(cDir, cacheCallback, user, &c.failure)); err != nil {
		return nil, err
	}
	return entries, nil
}

// ClearCache deletes the cache's own files of one part. An empty dir is the default one.
func ClearCache(dir string, part CachePart) error {
	c := begin("ClearCache")
	defer c.end()
	cDir := c.string("dir", dir)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_cache_clear(cDir, C.fp8rt_cache_part(part), &c.failure))
}
