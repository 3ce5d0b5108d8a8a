//! Reading, saving and restoring a scaler's state.

use std::sync::Arc;

use crate::call::Destination;
use crate::ffi::{self, check};
use crate::{Result, Scaler, Stream, Tensor, sys};

/// A copy of what a [`Scaler`] has learned.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScalerState {
    /// The next tensor's scale, or `None` while it comes from each tensor.
    pub scale: Option<f32>,
    /// The largest amax since the last update.
    pub pending: f32,
    /// Whether it records nothing and ignores updates.
    pub frozen: bool,
    /// The amaxes of earlier steps, newest first.
    pub history: Vec<f32>,
}

impl Stream {
    /// Reads a scaler's state. Waits.
    pub fn state_of(&mut self, scaler: &Scaler) -> Result<ScalerState> {
        let raw = self.begin().scaler("the scaler", scaler)?;
        // SAFETY: the handle is live, and the view gets the same owner. It stays in here, so that
        // safe code can neither share the state nor write what the kernels do not expect.
        let view = unsafe {
            Tensor::new(Arc::clone(&scaler.memory), |view, error| {
                sys::fp8rt_scaler_view_state(raw, view, error)
            })
        }?;
        let state: Vec<f32> = self.download(&view)?;
        Ok(ScalerState {
            scale: Some(state[sys::FP8RT_STATE_SCALE as usize]).filter(|&scale| scale != 0.0),
            pending: state[sys::FP8RT_STATE_PENDING as usize],
            frozen: state[sys::FP8RT_STATE_FROZEN as usize] != 0.0,
            history: state[sys::FP8RT_STATE_HISTORY as usize..].to_vec(),
        })
    }

    /// Gives a scaler as versioned, checksummed bytes that are the same on every device. Waits.
    pub fn save(&mut self, scaler: &Scaler) -> Result<Vec<u8>> {
        let mut call = self.begin();
        let scaler = call.scaler("the scaler", scaler)?;
        // SAFETY: `call` admitted the scaler.
        ffi::bytes(|buffer, capacity, size, error| unsafe {
            sys::fp8rt_scaler_save(scaler, buffer.cast(), capacity, size, &call.run, error)
        })
    }

    /// Fills a scaler of the same description from `saved`, so that its groups and graphs go on.
    /// Waits.
    pub fn restore(&mut self, scaler: &mut Scaler, saved: &[u8]) -> Result<()> {
        let mut call = self.begin();
        let (scaler, size) = (call.scaler("the scaler", &*scaler)?, saved.len() as u64);
        // SAFETY: `call` admitted the scaler, and the library is done with the slice on return.
        check(|error| unsafe {
            sys::fp8rt_scaler_restore(scaler, saved.as_ptr().cast(), size, &call.run, error)
        })
    }
}
