package fp8rt

// #include <fp8rt.h>
import "C"

import (
	"fmt"
	"reflect"
	"unsafe"
)

// Element is a type that holds a tensor's elements on the host: float32, the bits of a float16
// or a bfloat16, int32, int64, or bytes. Bytes suit every [DType], in the machine's byte order.
type Element interface {
	~float32 | ~uint16 | ~int32 | ~int64 | ~byte
}

// Upload fills t, whatever its layout, from a dense row-major slice of exactly its size. Of an FP8
// tensor it writes the codes; [Tensor.Scales] gives the rest. It waits for the stream, and is done
// with the slice when it returns.
func Upload[E Element](run Run, t *Tensor, from []E) error {
	host, element := asBytes(from)
	return upload(run, t, host, element)
}

// Download is the reverse of [Upload].
func Download[E Element](run Run, t *Tensor, into []E) error {
	host, element := asBytes(into)
	return download(run, t, host, element)
}

func asBytes[E Element](s []E) (bytes []byte, element reflect.Type) {
	size := len(s) * int(unsafe.Sizeof(E(0)))
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), size), reflect.TypeFor[E]()
}

func upload(run Run, t *Tensor, host []byte, element reflect.Type) error {
	c := begin("Upload")
	defer c.end()
	self := c.transferred(t, len(host), element)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	from := indexable(host)
	return c.check(C.fp8rt_tensor_upload(self, unsafe.Pointer(&from[0]), C.uint64_t(len(host)), &c.run, &c.failure))
}

func download(run Run, t *Tensor, host []byte, element reflect.Type) error {
	c := begin("Download")
	defer c.end()
	self := c.transferred(t, len(host), element)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	into := indexable(host)
	return c.check(C.fp8rt_tensor_download(self, unsafe.Pointer(&into[0]), C.uint64_t(len(host)), &c.run, &c.failure))
}

// transferred holds t and checks a slice against it. C only counts bytes, and would take two
// bfloat16 values for a float32.
func (c *call) transferred(t *Tensor, bytes int, element reflect.Type) *C.fp8rt_tensor {
	self := c.tensor("the tensor", t)
	d := c.describe(self)
	size := int(element.Size())
	if size != 1 && size != d.DType.Size() {
		c.refuse(nil, "the slice has %d-byte elements, but the tensor is %v", size, d.DType)
	}
	if size == 4 && (element.Kind() == reflect.Float32) != (d.DType == Float32) {
		c.refuse(nil, "the slice has %v elements, but the tensor is %v", element.Kind(), d.DType)
	}
	if needed := d.elements() * d.DType.Size(); bytes != needed {
		shape := fmt.Sprintf("%dx%d", d.Rows, d.Cols)
		if d.Matrices > 1 {
			shape = fmt.Sprintf("%dx%s", d.Matrices, shape)
		}
		c.refuse(nil, "the slice has %d elements, but a %s %v tensor needs %d", bytes/size, shape, d.DType, needed/size)
	}
	return self
}

// indexable returns b, or a stand-in if b is empty, so that a call of C can say &b[0]. Given a
// pointer in any other form, cgo searches the whole struct that b may lie in for Go pointers.
func indexable(b []byte) []byte {
	if len(b) == 0 {
		return make([]byte, 1)
	}
	return b
}
