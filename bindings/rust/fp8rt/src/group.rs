use std::sync::Arc;

use crate::ffi::Handle;
use crate::ownership::Ownership;
use crate::{Context, Result, Scaler, sys};

/// Scalers that [end their step](crate::Queue::update_group) in one launch. It keeps them alive.
#[derive(Debug)]
pub struct Group {
    pub(crate) handle: Handle<sys::fp8rt_group>,
    pub(crate) members: Vec<Arc<Ownership>>,
    pub(crate) context: Context,
}

impl Group {
    /// Groups scalers of any kinds, none of them twice. The stream that uses it must own them all.
    pub fn new<'a>(
        context: &Context,
        scalers: impl IntoIterator<Item = &'a Scaler>,
    ) -> Result<Self> {
        let (raw, members): (Vec<_>, Vec<_>) =
            scalers.into_iter().map(|each| (each.handle.get(), Arc::clone(&each.memory))).unzip();
        // SAFETY: the handles are live, and the call touches none of their state.
        let handle = unsafe {
            Handle::new(sys::fp8rt_group_destroy, |group, error| {
                sys::fp8rt_group_create(context.get(), raw.as_ptr(), raw.len() as i64, group, error)
            })
        }?;
        Ok(Self { handle, members, context: context.clone() })
    }
}
