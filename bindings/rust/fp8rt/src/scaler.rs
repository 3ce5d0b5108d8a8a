use std::sync::Arc;

use crate::ffi::{Handle, check};
use crate::ownership::{Owner, Ownership};
use crate::sys::{self, fp8rt_error, fp8rt_scaler, fp8rt_status};
use crate::{Context, Result, ScalerDesc, Stream};

/// The state machine that chooses scales. Its state is on the device, and belongs to one stream.
#[derive(Debug)]
pub struct Scaler {
    pub(crate) handle: Handle<fp8rt_scaler>,
    pub(crate) memory: Arc<Ownership>,
}

impl Scaler {
    /// Makes a fresh scaler on `stream`.
    pub fn new(stream: &Stream, desc: ScalerDesc) -> Result<Self> {
        let (context, raw) = (stream.context(), desc.to_raw()?);
        // SAFETY: the context is live, and the new state is written when the call returns.
        unsafe {
            Self::own(context, stream.id, |scaler, error| {
                sys::fp8rt_scaler_create(context.get(), &raw, scaler, error)
            })
        }
    }

    /// Makes a scaler on `stream` from what [`Stream::save`] gave, on any device or in any
    /// language.
    pub fn load(stream: &Stream, saved: &[u8]) -> Result<Self> {
        let (context, size) = (stream.context(), saved.len() as u64);
        // SAFETY: as in `new`, and the library is done with the slice on return.
        unsafe {
            Self::own(context, stream.id, |scaler, error| {
                sys::fp8rt_scaler_load(context.get(), saved.as_ptr().cast(), size, scaler, error)
            })
        }
    }

    /// A scaler with no state, for a [`Plan`](crate::Plan).
    pub fn placeholder(context: &Context, desc: ScalerDesc) -> Result<Self> {
        Self::wrap(context, Owner::NOBODY, desc, 0)
    }

    /// Borrows state of `4 + history` floats, as it stands or for
    /// [`initialize`](crate::Queue::initialize) to fill.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw`](crate::Tensor::from_raw), and groups count as users too.
    pub unsafe fn from_raw(stream: &Stream, desc: ScalerDesc, state_address: u64) -> Result<Self> {
        Self::wrap(stream.context(), stream.id, desc, state_address)
    }

    /// Points a scaler made by [`from_raw`](Self::from_raw) at other state. Refused in a group.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn set_address(&mut self, state_address: u64) -> Result<()> {
        let scaler = self.handle.get();
        // SAFETY: `&mut` excludes every other use of the handle.
        check(|error| unsafe { sys::fp8rt_scaler_set_address(scaler, state_address, error) })
    }

    /// The description, with defaults filled in.
    pub fn desc(&self) -> Result<ScalerDesc> {
        let mut raw = c_struct!(fp8rt_scaler_desc {});
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_scaler_describe(self.handle.get(), &mut raw, error) })?;
        ScalerDesc::from_raw(&raw)
    }

    fn wrap(context: &Context, owner: Owner, desc: ScalerDesc, address: u64) -> Result<Self> {
        let raw = desc.to_raw()?;
        // SAFETY: the context is live, and only `from_raw` comes here with an address.
        unsafe {
            Self::own(context, owner, |scaler, error| {
                sys::fp8rt_scaler_wrap(context.get(), &raw, address, scaler, error)
            })
        }
    }

    /// # Safety
    /// If `create` succeeds, it has stored a new scaler whose state `owner` may use.
    unsafe fn own(
        context: &Context,
        owner: Owner,
        create: impl FnOnce(*mut *mut fp8rt_scaler, *mut fp8rt_error) -> fp8rt_status,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let handle = unsafe { Handle::new(sys::fp8rt_scaler_destroy, create) }?;
        Ok(Self { handle, memory: Ownership::new(context, owner) })
    }
}
