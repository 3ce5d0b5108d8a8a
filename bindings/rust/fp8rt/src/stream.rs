use crate::call::{Call, Destination};
use crate::ffi::{Handle, check};
use crate::ownership::{Access, Owner, Ownership};
use crate::{Context, DType, Queue, Result, Tensor, TensorDesc, sys};

/// Runs calls in order, and [owns](crate#why-safe-code-cannot-race) the memory made on it.
///
/// On a GPU the operations of [`Queue`] return before they have run. On the CPU they have finished.
/// Dropping a stream lets its work finish, and leaves what it still owns unusable.
#[derive(Debug)]
pub struct Stream {
    value: u64,
    pub(crate) id: Owner,
    /// Out of the user's reach, so it needs no check and may stay uninitialized.
    workspace: Option<Tensor>,
    _handle: Option<Handle<sys::fp8rt_stream>>,
    context: Context,
}

impl Stream {
    /// Makes a stream, which does not synchronize with the device's default one.
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context is live, and the stream lasts as long as the handle stored with it.
        unsafe {
            let handle = Handle::new(sys::fp8rt_stream_destroy, |stream, error| {
                sys::fp8rt_stream_create(context.get(), stream, error)
            })?;
            let stream = Self::from_raw(context, sys::fp8rt_stream_value(handle.get()));
            Ok(Self { _handle: Some(handle), ..stream })
        }
    }

    /// Borrows a `CUstream` or a `hipStream_t`. 0 is the default stream.
    ///
    /// # Safety
    /// - `stream` belongs to the primary context of `context`'s device, and outlives the result.
    /// - It is the same stream on every thread, which the per-thread default stream is not.
    /// - Nothing else uses it during [`record_graph`](Self::record_graph).
    /// - If another library captures calls on it, the tensors and scalers of those calls outlive
    ///   that graph, and each of its launches counts as a use of them on this stream.
    pub unsafe fn from_raw(context: &Context, stream: u64) -> Self {
        let (id, context) = (Owner::new_stream(), context.clone());
        Self { value: stream, id, workspace: None, _handle: None, context }
    }

    /// The `CUstream` or `hipStream_t`, for another library to queue work on.
    pub fn as_raw(&self) -> u64 {
        self.value
    }

    /// The context that this stream runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Waits for all that is queued.
    pub fn synchronize(&mut self) -> Result<()> {
        // SAFETY: the stream is live, and of this context.
        check(|error| unsafe { sys::fp8rt_synchronize(self.context.get(), self.value, error) })
    }

    /// Keeps `bytes` for temporaries, as from
    /// [`Plan::workspace_bytes`](crate::Plan::workspace_bytes).
    ///
    /// A call that needs more is then refused. With 0, the default, each call takes stream-ordered
    /// scratch from the library.
    pub fn set_workspace(&mut self, bytes: usize) -> Result<()> {
        let desc = TensorDesc::new(DType::U8, [1, bytes]);
        // SAFETY: no workspace is ever handed out.
        let allocate = || unsafe { Tensor::uninitialized(self, desc) };
        self.workspace = (bytes > 0).then(allocate).transpose()?;
        Ok(())
    }

    pub(crate) fn check(&self, name: &str, memory: &Ownership, access: Access) -> Result<()> {
        self.context.check_same(name, &memory.context)?;
        memory.check(name, self.id, access)
    }

    pub(crate) fn run(&self) -> sys::fp8rt_run {
        let workspace = self.workspace.as_ref();
        c_struct!(fp8rt_run {
            stream: self.value,
            workspace: workspace.map_or(0, Tensor::address),
            workspace_bytes: workspace.map_or(0, |tensor| tensor.shape()[1] as u64),
        })
    }
}

impl Destination for Stream {
    fn begin(&mut self) -> Call<'_> {
        Call::on(self, None)
    }
}

impl Queue for Stream {}
