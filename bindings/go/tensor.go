package fp8rt

// #include <fp8rt.h>
import "C"

import "unsafe"

// A Tensor is a matrix or a stack of them on a device, with scales if it is FP8. A view is a Tensor
// that shares another's memory, keeps it alive, and has its own Close.
type Tensor struct{ tensor *handle }

// NewTensor allocates an uninitialized tensor, laid out by [TensorDesc.LayOut].
func (ctx *Context) NewTensor(desc TensorDesc) (*Tensor, error) {
	c := begin("Context.NewTensor")
	defer c.end()
	self := c.context(ctx)
	c.setTensorDesc(desc)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_tensor_create(self, &c.tensorDesc, made, &c.failure)
	})
}

// WrapTensor borrows device memory from outside Go. Name a layout or give strides, for the scales
// too. Without an address the tensor is a placeholder, for a [Plan] or [Tensor.SetAddress].
func (ctx *Context) WrapTensor(desc TensorDesc) (*Tensor, error) {
	c := begin("Context.WrapTensor")
	defer c.end()
	self := c.context(ctx)
	c.setTensorDesc(desc)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_tensor_wrap(self, &c.tensorDesc, made, &c.failure)
	})
}

// Close releases the tensor. Freeing the last handle to GPU memory waits for the device.
func (t *Tensor) Close() error { return t.handle().close() }

// Describe returns the tensor's shape, strides and addresses. The addresses do not keep t alive.
func (t *Tensor) Describe() (TensorDesc, error) {
	c := begin("Tensor.Describe")
	defer c.end()
	desc := c.describe(c.tensor("the tensor", t))
	return desc, c.err
}

// SetAddress points a borrowing tensor at other memory of the same layout. Views, plans, graphs
// and queued work keep the old addresses. It may not overlap another use of t.
func (t *Tensor) SetAddress(address, scalesAddress uintptr) error {
	c := begin("Tensor.SetAddress")
	defer c.end()
	self := (*C.fp8rt_tensor)(c.hold("the tensor", t.handle(), alone))
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_tensor_set_address(self, C.uint64_t(address), C.uint64_t(scalesAddress), &c.failure))
}

// Transposed returns a view of the transpose, block and scales included.
func (t *Tensor) Transposed() (*Tensor, error) {
	c := begin("Tensor.Transposed")
	defer c.end()
	self := c.tensor("the tensor", t)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_tensor_view_transposed(self, made, &c.failure)
	})
}

// Rows returns a view of count rows. Where blocks are 128 high, first is a multiple of 128.
// A view that shares a scale with other rows is refused as an output, which would change them.
func (t *Tensor) Rows(first, count int) (*Tensor, error) {
	c := begin("Tensor.Rows")
	defer c.end()
	self := c.tensor("the tensor", t)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_tensor_view_rows(self, C.int64_t(first), C.int64_t(count), made, &c.failure)
	})
}

// Matrices returns a view of count matrices of a stack. A stack of one is just a matrix.
func (t *Tensor) Matrices(first, count int) (*Tensor, error) {
	c := begin("Tensor.Matrices")
	defer c.end()
	self := c.tensor("the tensor", t)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_tensor_view_matrices(self, C.int64_t(first), C.int64_t(count), made, &c.failure)
	})
}

// Scales returns a view of an FP8 tensor's scales: Float32, or for MXFP8 E8M0FNU.
func (t *Tensor) Scales() (*Tensor, error) {
	c := begin("Tensor.Scales")
	defer c.end()
	self := c.tensor("the tensor", t)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_tensor_view_scales(self, made, &c.failure)
	})
}

func (t *Tensor) handle() *handle {
	if t == nil {
		return nil
	}
	return t.tensor
}

func (c *call) tensor(name string, t *Tensor) *C.fp8rt_tensor {
	return (*C.fp8rt_tensor)(c.hold(name, t.handle(), shared))
}

func (c *call) optionalTensor(name string, t *Tensor) *C.fp8rt_tensor {
	if t == nil {
		return nil
	}
	return c.tensor(name, t)
}

func (c *call) describe(t *C.fp8rt_tensor) TensorDesc {
	c.setTensorDesc(TensorDesc{})
	if c.err == nil {
		c.err = c.check(C.fp8rt_tensor_describe(t, &c.tensorDesc, &c.failure))
	}
	return goTensorDesc(&c.tensorDesc)
}

func (c *call) newTensor(create func(**C.fp8rt_tensor) C.fp8rt_status) (*Tensor, error) {
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_tensor
	if err := c.check(create(&made)); err != nil {
		return nil, err
	}
	return &Tensor{c.adopt(unsafe.Pointer(made), func(p unsafe.Pointer) {
		C.fp8rt_tensor_destroy((*C.fp8rt_tensor)(p))
	})}, nil
}
