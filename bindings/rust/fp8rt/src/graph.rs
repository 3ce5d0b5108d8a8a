use std::sync::Arc;

use crate::call::{Call, Destination, Use};
use crate::ffi::{Handle, check};
use crate::ownership::{Access, Owner};
use crate::{Context, Error, ErrorKind, Queue, Result, Stream, sys};

/// Calls recorded once, to be [launched](Stream::launch) as one. It keeps their memory alive.
#[derive(Debug)]
pub struct Graph {
    handle: Handle<sys::fp8rt_graph>,
    stream: Owner,
    uses: Vec<Use>,
    _context: Context,
}

/// The [`Queue`] that [`Stream::record_graph`] lends to its closure.
#[derive(Debug)]
pub struct Recording<'a> {
    stream: &'a mut Stream,
    uses: &'a mut Vec<Use>,
}

impl Stream {
    /// Records the calls that `record` makes, and runs none. An error or a panic abandons them.
    pub fn record_graph(
        &mut self,
        record: impl FnOnce(&mut Recording<'_>) -> Result<()>,
    ) -> Result<Graph> {
        // SAFETY: the stream is live, and of this context. Dropping the handle ends the recording.
        let handle = unsafe {
            Handle::new(sys::fp8rt_graph_destroy, |graph, error| {
                sys::fp8rt_graph_begin(self.context().get(), self.as_raw(), graph, error)
            })
        }?;
        let mut uses = Vec::new();
        record(&mut Recording { stream: self, uses: &mut uses })?;
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_graph_end(handle.get(), error) })?;

        // A launch then checks each allocation once: for writing, if any call writes it.
        uses.sort_unstable_by_key(|used| (Arc::as_ptr(&used.memory), used.access == Access::Read));
        uses.dedup_by_key(|used| Arc::as_ptr(&used.memory));
        Ok(Graph { handle, stream: self.id, uses, _context: self.context().clone() })
    }

    /// Queues a graph that this stream recorded, if it may still use all of the graph's memory.
    pub fn launch(&mut self, graph: &Graph) -> Result<()> {
        // The graph may hold its stream's workspace, which nothing else guards.
        if graph.stream != self.id {
            return Err(Error::new(ErrorKind::NotOwner, "another stream recorded the graph"));
        }
        for used in &graph.uses {
            self.check("an operand of the graph", &used.memory, used.access)?;
        }
        // SAFETY: this stream may use all that the graph does, which the library has kept alive.
        check(|error| unsafe { sys::fp8rt_graph_launch(graph.handle.get(), self.as_raw(), error) })
    }
}

impl Destination for Recording<'_> {
    fn begin(&mut self) -> Call<'_> {
        Call::on(self.stream, Some(self.uses))
    }
}

impl Queue for Recording<'_> {}
