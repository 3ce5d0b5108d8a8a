use std::time::Duration;

use crate::ffi::{Handle, check};
use crate::{Context, Result, Stream, sys};

/// A point in a stream's work, to wait for or to time.
#[derive(Debug)]
pub struct Event {
    handle: Handle<sys::fp8rt_event>,
    context: Context,
}

impl Event {
    /// Makes an event. Until it is [recorded](Stream::record_event), waiting for it does nothing.
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context is live.
        let handle = unsafe {
            Handle::new(sys::fp8rt_event_destroy, |event, error| {
                sys::fp8rt_event_create(context.get(), event, error)
            })
        }?;
        Ok(Self { handle, context: context.clone() })
    }

    /// Makes this thread wait for the event.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_event_synchronize(self.handle.get(), error) })
    }

    /// Waits for both events and gives the time between them, or zero if `start` came later.
    pub fn duration_since(&self, start: &Self) -> Result<Duration> {
        let (start, end, mut seconds) = (start.handle.get(), self.handle.get(), 0.0);
        // SAFETY: the handles are live.
        check(|error| unsafe { sys::fp8rt_event_elapsed(start, end, &mut seconds, error) })?;
        Ok(Duration::from_secs_f64(seconds.max(0.0)))
    }
}

impl Stream {
    /// Moves `event` to the end of what is queued now.
    pub fn record_event(&mut self, event: &mut Event) -> Result<()> {
        self.context().check_same("the event", &event.context)?;
        // SAFETY: both are live, and of one context.
        check(|error| unsafe { sys::fp8rt_event_record(event.handle.get(), self.as_raw(), error) })
    }

    /// Makes later work on this stream wait for `event`.
    pub fn wait_for(&mut self, event: &Event) -> Result<()> {
        self.context().check_same("the event", &event.context)?;
        // SAFETY: both are live, and of one context.
        check(|error| unsafe { sys::fp8rt_event_wait(event.handle.get(), self.as_raw(), error) })
    }
}
