//! One layer on a device, ready for any batch up to a bound.

use fp8rt::{
    Context, DType, Linear, Plan, Queue, Recipe, Result, Stream, Tensor, TensorDesc, bf16,
};

use crate::checkpoint::Layer;

pub struct Server {
    stream: Stream,
    model: Model,
    x: Tensor,
    y: Tensor,
}

struct Model {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Model {
    /// Serves the plan and the stream alike. It quantizes `x` in 1x128 blocks on the way.
    fn forward(&self, queue: &mut impl Queue, x: &Tensor, y: &mut Tensor) -> Result<()> {
        queue.forward(Linear::new(Recipe::Block), x, &self.weight, self.bias.as_ref(), y, None)
    }
}

impl Server {
    pub fn new(context: &Context, layer: &Layer<'_>, max_batch: usize) -> Result<Self> {
        let mut stream = Stream::new(context)?;
        let [n, k] = layer.shape;
        let desc = TensorDesc::new(DType::E4M3Fn, layer.shape).block(layer.block);
        let weight = Tensor::from_codes(&mut stream, desc, layer.codes, &layer.scales)?;
        let bias = layer.bias.as_ref().map(|bias| Tensor::from_slice(&mut stream, [1, n], bias));
        let model = Model { weight, bias: bias.transpose()? };
        let x = Tensor::zeros(&mut stream, TensorDesc::new(DType::Bf16, [max_batch, k]))?;
        let mut y = Tensor::zeros(&mut stream, TensorDesc::new(DType::F32, [max_batch, n]))?;

        // Preparing the largest batch prepares every smaller one.
        let mut plan = Plan::new(context)?;
        plan.upload(&x)?;
        model.forward(&mut plan, &x, &mut y)?;
        plan.download(&y)?;
        plan.prepare()?;
        stream.set_workspace(plan.workspace_bytes()?)?;
        Ok(Self { stream, model, x, y })
    }

    /// Neither compiles nor allocates on the device: a batch is a view of the first rows.
    pub fn answer(&mut self, batch: &[bf16]) -> Result<Vec<f32>> {
        let rows = batch.len() / self.x.shape()[1];
        let (mut x, mut y) = (self.x.rows(..rows)?, self.y.rows(..rows)?);
        self.stream.upload(&mut x, batch)?;
        self.model.forward(&mut self.stream, &x, &mut y)?;
        self.stream.download(&y)
    }
}
