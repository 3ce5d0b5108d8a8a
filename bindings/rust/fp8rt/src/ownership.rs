//! Who may use an allocation. The crate's soundness rests on this file.
//!
//! An answer of `check` cannot go stale during a call. Memory leaves a stream only through that
//! stream's `&mut`, which the call holds, and shared memory stays shared.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Context, Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(u64);

impl Owner {
    /// Of a placeholder.
    pub(crate) const NOBODY: Self = Self(0);
    /// Of memory between `send` and `receive`.
    pub(crate) const PARCEL: Self = Self(1);
    /// Of memory that all may read and none may write.
    pub(crate) const EVERYBODY: Self = Self(2);

    /// Never used twice, because a dropped stream's work may still be running.
    pub(crate) fn new_stream() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(Owner::EVERYBODY.0 + 1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// One for each allocation, held by all its views and by the groups and graphs that use it.
#[derive(Debug)]
pub struct Ownership {
    pub(crate) context: Context,
    owner: AtomicU64,
}

impl Ownership {
    pub(crate) fn new(context: &Context, owner: Owner) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), owner: AtomicU64::new(owner.0) })
    }

    pub(crate) fn check(&self, name: &str, stream: Owner, access: Access) -> Result<()> {
        let cause = match Owner(self.owner.load(Ordering::Acquire)) {
            owner if owner == stream => return Ok(()),
            Owner::EVERYBODY if access == Access::Read => return Ok(()),
            Owner::EVERYBODY => "has been shared, so it can only be read",
            Owner::NOBODY => "is a placeholder, which serves only plans",
            Owner::PARCEL => "has been sent, and no stream has received it yet",
            _ => "belongs to another stream, which must first share it or send it",
        };
        Err(Error::new(ErrorKind::NotOwner, format!("{name} {cause}")))
    }

    pub(crate) fn is_shared(&self) -> bool {
        Owner(self.owner.load(Ordering::Acquire)) == Owner::EVERYBODY
    }

    /// # Safety
    /// The caller holds the present owner exclusively, and all work so far is ordered before any
    /// that `owner` can start.
    pub(crate) unsafe fn pass_to(&self, owner: Owner) {
        self.owner.store(owner.0, Ordering::Release);
    }
}
