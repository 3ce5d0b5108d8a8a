//! A model that is ready for any batch up to a bound.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use fp8rt::{Context, DType, Graph, Plan, Queue, Result, Stream, Tensor, TensorDesc, bf16};

use crate::checkpoint::Part;
use crate::model::{Layer, Mlp};

pub struct Server {
    stream: Stream,
    model: Model,
    x: Tensor,
    /// By the batch's rows.
    graphs: HashMap<usize, Graph>,
}

enum Model {
    Layer { layer: Box<Layer>, y: Box<Tensor> },
    Mlp(Box<Mlp>),
}

impl Model {
    fn forward(&self, queue: &mut impl Queue, x: &mut Tensor) -> Result<()> {
        match self {
            Self::Layer { layer, y } => layer.forward(queue, x, &mut y.rows(..x.shape()[0])?),
            Self::Mlp(mlp) => mlp.forward(queue, x),
        }
    }
}

impl Server {
    pub fn new(context: &Context, part: &Part<'_>, max_batch: usize) -> Result<Self> {
        let mut stream = Stream::new(context)?;
        let desc = TensorDesc::new(DType::Bf16, [max_batch, part.width()]);
        let mut x = Tensor::zeros(&mut stream, desc)?;
        let mut plan = Plan::new(context)?;
        plan.upload(&x)?;
        let model = match part {
            Part::Layer(layer) => {
                let desc = TensorDesc::new(DType::F32, [max_batch, layer.shape[0]]);
                let y = Tensor::zeros(&mut stream, desc)?;
                plan.download(&y)?;
                Model::Layer { layer: Layer::new(&mut stream, layer)?.into(), y: y.into() }
            }
            Part::Mlp(mlp) => {
                plan.download(&x)?;
                Model::Mlp(Mlp::new(&mut stream, mlp, max_batch)?.into())
            }
        };

        // Preparing the largest batch prepares every smaller one.
        model.forward(&mut plan, &mut x)?;
        plan.prepare()?;
        stream.set_workspace(plan.workspace_bytes()?)?;
        Ok(Self { stream, model, x, graphs: HashMap::new() })
    }

    /// One upload, one launch and one download. A batch is a view of the first rows, so nothing is
    /// compiled or allocated on the device.
    pub fn answer(&mut self, batch: &[bf16]) -> Result<Vec<f32>> {
        let Self { stream, model, x, graphs } = self;
        let rows = batch.len() / x.shape()[1];
        let mut x = x.rows(..rows)?;
        let graph = match graphs.entry(rows) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(stream.record_graph(|it| model.forward(it, &mut x))?),
        };
        stream.upload(&mut x, batch)?;
        stream.launch(graph)?;
        match model {
            Model::Layer { y, .. } => stream.download(&y.rows(..rows)?),
            Model::Mlp(_) => Ok(stream.download(&x)?.into_iter().map(bf16::to_f32).collect()),
        }
    }
}
