use crate::call::Call;
use crate::{Result, Scaler, Tensor, sys};

/// Where a norm or an activation writes one result: to any of three tensors. The FP8 ones get
/// exactly what [`quantize`](crate::Queue::quantize) would make of the values.
#[derive(Debug, Default)]
pub struct Output<'a> {
    values: Option<&'a mut Tensor>,
    scaler: Option<&'a Scaler>,
    quantized: Option<&'a mut Tensor>,
    transposed: Option<&'a mut Tensor>,
}

impl<'a> Output<'a> {
    /// No tensor yet.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Gets the result in the input's dtype.
        values: &'a mut Tensor,
        /// Required with either FP8 tensor.
        scaler: &'a Scaler,
        /// Gets the result in FP8.
        quantized: &'a mut Tensor,
        /// Gets its transpose in FP8, with the same block.
        transposed: &'a mut Tensor,
    }

    pub(crate) fn into_raw(self, name: &str, call: &mut Call<'_>) -> Result<sys::fp8rt_output> {
        Ok(c_struct!(fp8rt_output {
            values: call.write(name, self.values)?,
            scaler: call.scaler("the scaler", self.scaler)?,
            quantized: call.write(name, self.quantized)?,
            transposed: call.write(name, self.transposed)?,
        }))
    }
}

impl<'a> From<&'a mut Tensor> for Output<'a> {
    /// The values alone.
    fn from(values: &'a mut Tensor) -> Self {
        Self::new().values(values)
    }
}
