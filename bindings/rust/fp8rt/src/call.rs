//! The gate between Rust's handles and a call that uses their memory.

use std::ptr;
use std::sync::Arc;

use crate::ownership::{Access, Ownership};
use crate::{Group, Result, Scaler, Stream, Tensor, sys};

/// Seals [`Queue`](crate::Queue).
pub trait Destination {
    fn begin(&mut self) -> Call<'_>;
}

/// An operand of a recorded call, to be checked again at each launch.
#[derive(Debug)]
pub(crate) struct Use {
    pub(crate) memory: Arc<Ownership>,
    pub(crate) access: Access,
}

/// One call in the making. It gives an operand's pointer only if the call may use its memory.
#[derive(Debug)]
pub struct Call<'a> {
    pub(crate) run: sys::fp8rt_run,
    /// None in a plan, which touches no memory.
    stream: Option<&'a mut Stream>,
    recorded: Option<&'a mut Vec<Use>>,
}

impl<'a> Call<'a> {
    pub(crate) fn on(stream: &'a mut Stream, recorded: Option<&'a mut Vec<Use>>) -> Self {
        Self { run: stream.run(), stream: Some(stream), recorded }
    }

    pub(crate) fn planned(plan: *mut sys::fp8rt_plan) -> Self {
        Self { run: c_struct!(fp8rt_run { plan }), stream: None, recorded: None }
    }

    pub(crate) fn read<'t>(
        &mut self,
        name: &str,
        tensor: impl Into<Option<&'t Tensor>>,
    ) -> Result<*const sys::fp8rt_tensor> {
        let Some(tensor) = tensor.into() else { return Ok(ptr::null()) };
        self.admit(name, &tensor.memory, Access::Read)?;
        Ok(tensor.handle.get())
    }

    pub(crate) fn write<'t>(
        &mut self,
        name: &str,
        tensor: impl Into<Option<&'t mut Tensor>>,
    ) -> Result<*mut sys::fp8rt_tensor> {
        let Some(tensor) = tensor.into() else { return Ok(ptr::null_mut()) };
        self.admit(name, &tensor.memory, Access::Write)?;
        Ok(tensor.handle.get())
    }

    pub(crate) fn scaler<'s>(
        &mut self,
        name: &str,
        scaler: impl Into<Option<&'s Scaler>>,
    ) -> Result<*mut sys::fp8rt_scaler> {
        let Some(scaler) = scaler.into() else { return Ok(ptr::null_mut()) };
        self.admit(name, &scaler.memory, Access::Write)?;
        Ok(scaler.handle.get())
    }

    pub(crate) fn group(&mut self, group: &Group) -> Result<*mut sys::fp8rt_group> {
        if let Some(stream) = &self.stream {
            stream.context().check_same("the group", &group.context)?;
        }
        for member in &group.members {
            self.admit("a scaler of the group", member, Access::Write)?;
        }
        Ok(group.handle.get())
    }

    fn admit(&mut self, name: &str, memory: &Arc<Ownership>, access: Access) -> Result<()> {
        if let Some(stream) = &self.stream {
            stream.check(name, memory, access)?;
        }
        if let Some(recorded) = &mut self.recorded {
            recorded.push(Use { memory: Arc::clone(memory), access });
        }
        Ok(())
    }
}
