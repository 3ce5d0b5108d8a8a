use std::any::Any;
use std::ffi::c_void;
use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::time::Duration;

use crate::ffi::{self, check};
use crate::{ErrorKind, Plan, Result, callback, sys};

c_enum! {
    /// How many configurations to consider.
    #[derive(Default)]
    Space {
        /// Those that are likely to win.
        #[default]
        Default = FP8RT_SPACE_DEFAULT,
        /// All that are valid.
        Exhaustive = FP8RT_SPACE_EXHAUSTIVE,
    }
}

/// One step of a search: a compile, or a candidate timed or rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TuneProgress {
    /// Steps so far.
    pub done: usize,
    /// Steps in all.
    pub total: usize,
    /// The candidate, or `None` after a compile.
    pub config: Option<String>,
    /// Why it was rejected.
    pub failure: Option<String>,
    /// Its time, if it was timed.
    pub time: Option<Duration>,
}

/// Sums over a plan's tunable calls. Dropped configurations are never compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TuneResult {
    /// Whether the callback ended the search early.
    pub cancelled: bool,
    /// Configurations timed.
    pub timed: usize,
    /// Those that failed to compile, to launch or to give the right answer.
    pub rejected: usize,
    /// Those whose K block is shorter than one matrix instruction.
    pub dropped_k_block: usize,
    /// Those with tiles that the copy engine cannot move.
    pub dropped_transfer: usize,
    /// Those that need too much shared memory.
    pub dropped_shared_memory: usize,
    /// Those whose accumulators would spill.
    pub dropped_registers: usize,
    /// Those not meant for this shape, these scales or this output.
    pub dropped_unsuited: usize,
    /// The time of the heuristic's choice.
    pub default_time: Duration,
    /// The time of the winner.
    pub best_time: Duration,
}

impl Plan {
    /// Times configurations on data of its own, and stores the winners for later calls. Waits.
    ///
    /// `progress` can end the search, which keeps the best so far. So does a panic in it, which
    /// then goes on from this call. Calls of fp8rt from inside it fail.
    pub fn tune(
        &self,
        space: Space,
        mut progress: impl FnMut(TuneProgress) -> ControlFlow<()>,
    ) -> Result<TuneResult> {
        let mut observer = Observer { progress: &mut progress, panic: None };
        let options = c_struct!(fp8rt_tune_options {
            space: space as i32,
            progress: Some(forward_progress),
            progress_user: (&raw mut observer).cast(),
        });
        let (plan, mut raw) = (self.handle.get(), c_struct!(fp8rt_tune_result {}));
        // SAFETY: the handle is live, and the library calls back on this thread, during the call.
        let outcome =
            check(|error| unsafe { sys::fp8rt_plan_tune(plan, &options, &mut raw, error) });
        if let Some(panic) = observer.panic {
            resume_unwind(panic);
        }
        let cancelled = match outcome {
            Ok(()) => false,
            Err(error) if error.kind() == ErrorKind::Cancelled => true,
            Err(error) => return Err(error),
        };
        Ok(TuneResult {
            cancelled,
            timed: raw.timed as usize,
            rejected: raw.rejected as usize,
            dropped_k_block: raw.dropped_k_block as usize,
            dropped_transfer: raw.dropped_transfer as usize,
            dropped_shared_memory: raw.dropped_shared_memory as usize,
            dropped_registers: raw.dropped_registers as usize,
            dropped_unsuited: raw.dropped_unsuited as usize,
            default_time: duration(raw.default_seconds),
            best_time: duration(raw.best_seconds),
        })
    }
}

struct Observer<'a> {
    progress: &'a mut dyn FnMut(TuneProgress) -> ControlFlow<()>,
    panic: Option<Box<dyn Any + Send>>,
}

unsafe extern "C" fn forward_progress(
    user: *mut c_void,
    raw: *const sys::fp8rt_tune_progress,
) -> i32 {
    // SAFETY: `user` is `tune`'s observer, and `raw` with its strings lasts until this returns.
    let (observer, raw, config, failure) = unsafe {
        let raw = &*raw;
        (&mut *user.cast::<Observer<'_>>(), raw, ffi::string(raw.config), ffi::string(raw.failure))
    };
    let step = TuneProgress {
        done: raw.done as usize,
        total: raw.total as usize,
        config: Some(config).filter(|text| !text.is_empty()),
        failure: Some(failure).filter(|text| !text.is_empty()),
        time: Some(duration(raw.seconds)).filter(|time| !time.is_zero()),
    };
    if observer.panic.is_none() {
        match callback::run(|| (observer.progress)(step)) {
            Ok(flow) => return flow.is_break().into(),
            Err(panic) => observer.panic = Some(panic),
        }
    }
    true.into()
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

// Only a GPU reports progress, so these play the library's part.
#[cfg(test)]
mod tests {
    use super::*;

    fn report(observer: &mut Observer<'_>) -> i32 {
        let raw = c_struct!(fp8rt_tune_progress {
            done: 2,
            total: 5,
            config: c"tile=64".as_ptr(),
            failure: c"".as_ptr(),
            seconds: 0.5,
        });
        // SAFETY: both outlive the call.
        unsafe { forward_progress(std::ptr::from_mut(observer).cast(), &raw) }
    }

    #[test]
    fn progress_is_translated_and_can_cancel() {
        for (flow, answer) in [(ControlFlow::Continue(()), 0), (ControlFlow::Break(()), 1)] {
            let mut seen = None;
            let mut progress = |step| {
                seen = Some(step);
                flow
            };
            assert_eq!(report(&mut Observer { progress: &mut progress, panic: None }), answer);
            let (config, time) = (Some("tile=64".into()), Some(Duration::from_millis(500)));
            assert_eq!(seen, Some(TuneProgress { done: 2, total: 5, config, failure: None, time }));
        }
    }

    #[test]
    fn a_panic_cancels_and_is_kept_for_the_caller() {
        let mut observer =
            Observer { progress: &mut |_| resume_unwind(Box::new(7u8)), panic: None };
        assert_eq!(report(&mut observer), 1);
        assert_eq!(observer.panic.unwrap().downcast_ref(), Some(&7u8));
        assert!(!callback::is_running());
    }
}
