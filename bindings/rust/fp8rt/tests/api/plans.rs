use std::ops::ControlFlow;

use crate::support::*;

#[test]
fn an_offline_plan_explains_a_pinned_configuration() -> Result<()> {
    let context = Context::builder().offline("sm_90").build()?;
    let a = Tensor::placeholder(&context, TensorDesc::new(E4M3Fn, [512, 512]))?;
    let mut y = Tensor::placeholder(&context, TensorDesc::new(Bf16, [512, 512]))?;
    let mut plan_with = |b: &Tensor, options| -> Result<Plan> {
        let mut plan = Plan::new(&context)?;
        plan.matmul_with(&a, b, &mut y, options)?;
        Ok(plan)
    };
    let (b, plain) = (a.transposed()?, MatmulOptions::new());
    let plan = plan_with(&b, plain)?;
    let configs = plan.configs(Space::Default)?;
    assert!(plan.configs(Space::Exhaustive)?.len() > configs.len());

    let first = plan_with(&b, plain.config(&configs[0]))?.explain()?;
    assert_ne!(first, plan_with(&b, plain.config(&configs[1]))?.explain()?);
    assert_ne!(plan.explain()?, plan_with(&b, plain.fast_accum(true))?.explain()?);
    assert!(plan_with(&a, plain)?.workspace_bytes()? >= 512 * 512, "b must be repacked");
    Ok(())
}

#[test]
fn a_plan_runs_nothing_and_sizes_the_workspace() -> Result<()> {
    let mut stream = stream();
    let (x, mut y) = (floats(&mut stream, [2, 3], &X), zeros(&mut stream, F32, [2, 2]));
    let scaler = exact_scaler(&stream);
    let layer = Linear::new(Recipe::Tensor).input_scaler(&scaler).weight_scaler(&scaler);
    let mut plan = Plan::new(stream.context())?;
    plan.forward(layer, &x, &x, None, &mut y, None)?;
    plan.download(&y)?;
    plan.prepare()?;
    assert_holds(&mut stream, &y, &[0.0; 4]);

    stream.set_workspace(1)?;
    assert_fails(
        stream.forward(layer, &x, &x, None, &mut y, None),
        ErrorKind::Invalid,
        "workspace",
    );
    stream.set_workspace(plan.workspace_bytes()?)?;
    stream.forward(layer, &x, &x, None, &mut y, None)?;
    assert_holds(&mut stream, &y, &X_TIMES_ITS_TRANSPOSE);
    Ok(())
}

#[test]
fn tuning_can_be_cancelled_on_a_gpu_and_finds_nothing_on_the_cpu() -> Result<()> {
    let folder = TemporaryFolder::new("tuning");
    let context = Context::builder().cache_dir(&folder.0).build()?;
    let x = Tensor::placeholder(&context, TensorDesc::new(Bf16, [256, 256]))?;
    let mut q = Tensor::placeholder(&context, TensorDesc::new(E4M3Fn, [256, 256]))?;
    let mut plan = Plan::new(&context)?;
    plan.quantize(&Scaler::placeholder(&context, ScalerDesc::dynamic(E4M3Fn))?, &x, &mut q)?;

    let mut steps = 0;
    let report = plan.tune(Space::Default, |_| {
        steps += 1;
        ControlFlow::Break(())
    })?;
    let on_gpu = context.info()?.device != "cpu";
    assert_eq!((steps > 0, report.cancelled), (on_gpu, on_gpu));
    Ok(())
}
