//! The two ways in which memory leaves its stream.

use crate::ownership::{Access, Owner, Ownership};
use crate::{Event, Result, Scaler, Stream, Tensor};

/// What a stream can own: a [`Tensor`] or a [`Scaler`].
pub trait Resident: HasMemory {}

/// Seals [`Resident`].
pub trait HasMemory {
    fn memory(&self) -> &Ownership;
}

impl Resident for Tensor {}
impl HasMemory for Tensor {
    fn memory(&self) -> &Ownership {
        &self.memory
    }
}

impl Resident for Scaler {}
impl HasMemory for Scaler {
    fn memory(&self) -> &Ownership {
        &self.memory
    }
}

/// A tensor or a scaler on its way from [`Stream::send`] to [`Stream::receive`].
#[derive(Debug)]
#[must_use = "no stream can use the memory until one receives it"]
pub struct Parcel<T> {
    contents: T,
    sent: Event,
}

impl Stream {
    /// Waits for this stream, then lets every stream of the context read `tensor` and none write
    /// it.
    ///
    /// This is for good, and covers all of the memory, in every view of it.
    pub fn share(&mut self, tensor: &Tensor) -> Result<()> {
        self.check("the tensor", &tensor.memory, Access::Read)?;
        if !tensor.is_shared() {
            self.synchronize()?;
            // SAFETY: this stream is the owner, and its work is done.
            unsafe { tensor.memory.pass_to(Owner::EVERYBODY) };
        }
        Ok(())
    }

    /// Gives up all of the memory of `contents`, in every view of it. Does not wait.
    ///
    /// A failure drops `contents`, and leaves its other views as they were.
    pub fn send<T: Resident>(&mut self, contents: T) -> Result<Parcel<T>> {
        self.check("what is sent", contents.memory(), Access::Write)?;
        let mut sent = Event::new(self.context())?;
        self.record_event(&mut sent)?;
        // SAFETY: this stream is the owner, and a parcel starts no work.
        unsafe { contents.memory().pass_to(Owner::PARCEL) };
        Ok(Parcel { contents, sent })
    }

    /// Takes over a parcel's memory. Later work here follows what the sender had queued.
    ///
    /// The streams must be of one context. A failure drops the parcel, and no stream can use its
    /// memory again.
    pub fn receive<T: Resident>(&mut self, parcel: Parcel<T>) -> Result<T> {
        self.context().check_same("the parcel", &parcel.contents.memory().context)?;
        self.wait_for(&parcel.sent)?;
        // SAFETY: the parcel was the owner, and this stream now waits for its sender.
        unsafe { parcel.contents.memory().pass_to(self.id) };
        Ok(parcel.contents)
    }
}
