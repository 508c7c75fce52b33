//! Base models whose checkpoints are already quantised.

use super::*;

#[test]
fn a_quantised_checkpoint_has_its_librarys_values_and_takes_an_adapter() {
    for kind in ["nf4", "int8", "fp8"] {
        let sandbox = with_checkpoint(kind);
        sandbox.ft(["export", "quantized", "dense"]).succeeds();
        let found = load(sandbox.path("dense/model.safetensors"));
        for (name, expected) in load(
            fixture("models/quantized")
                .join(kind)
                .join("dequantized.st"),
        ) {
            assert!(
                relative_error(&found[&name], &expected) < 1e-6,
                "{kind}: {name}"
            );
        }
        assert!(read_json(sandbox.path("dense/config.json"))["quantization_config"].is_null());

        for model in ["dense", "quantized"] {
            train(
                &sandbox,
                &format!("on-{model}"),
                &format!("{SHORT} model_name_or_path={model}"),
            )
            .succeeds();
        }
        assert_close(
            &losses(&sandbox, "on-quantized"),
            &losses(&sandbox, "on-dense"),
            1e-5,
        );
        sandbox
            .ft(["export", "on-quantized", "merged", "--base", "qwen3"])
            .succeeds();
        train(
            &sandbox,
            "int8",
            "max_steps=1 model_name_or_path=quantized int8=true",
        )
        .succeeds();
        eval_loss(&sandbox, "int8", "int8=true");
        train(
            &sandbox,
            "full",
            "model_name_or_path=quantized use_peft=false",
        )
        .fails_with(&["cannot be trained", "use_peft=true"]);
    }
}

#[test]
fn a_damaged_or_unknown_quantised_checkpoint_is_refused_by_name() {
    type Damage<'a> = &'a dyn Fn(Tensor) -> Option<Tensor>;
    const LAYER: &str = "model.layers.1.mlp.up_proj";
    let shortened = |tensor: Tensor| tensor.narrow(0, 1, tensor.dims()[0] - 1).ok();
    let not_finite = |tensor: Tensor| (tensor * f64::NAN).ok();
    let damages: [(&str, &str, Damage, &str); 8] = [
        ("nf4", "weight", &shortened, "bytes"),
        ("nf4", "weight.absmax", &shortened, "scales do not fit"),
        ("nf4", "weight.nested_absmax", &not_finite, "not finite"),
        (
            "nf4",
            "weight.quant_map",
            &|table| table.neg().ok(),
            "is not the table",
        ),
        (
            "nf4",
            "weight.quant_state.bitsandbytes__nf4",
            &shortened,
            "quant_state",
        ),
        (
            "nf4",
            "weight.quant_state.bitsandbytes__nf4",
            &|_| None,
            "is missing",
        ),
        ("int8", "SCB", &|_| None, "SCB` is missing"),
        ("fp8", "weight_scale_inv", &shortened, "scales"),
    ];
    for (kind, part, damage, cause) in damages {
        let (sandbox, name) = (with_checkpoint(kind), format!("{LAYER}.{part}"));
        // Candle has no int8, so the other tensors are copied as bytes.
        let file = sandbox.path("quantized/model.safetensors");
        let bytes = fs::read(&file).unwrap();
        let mut views = HashMap::<_, _>::from_iter(
            ::safetensors::SafeTensors::deserialize(&bytes)
                .unwrap()
                .tensors(),
        );
        let original =
            safetensors::Load::load(&views.remove(&name).unwrap(), &Device::Cpu).unwrap();
        let damaged =
            ::safetensors::serialize(damage(original).map(|it| (name, it)), None).unwrap();
        views.extend(
            ::safetensors::SafeTensors::deserialize(&damaged)
                .unwrap()
                .tensors(),
        );
        fs::write(file, ::safetensors::serialize(views, None).unwrap()).unwrap();
        train(&sandbox, "run", "model_name_or_path=quantized")
            .fails_with(&[LAYER, "damaged", cause]);
    }
    let sandbox = with_checkpoint("fp8");
    let mut bytes = fs::read(sandbox.path("quantized/model.safetensors")).unwrap();
    let (header, metadata) = ::safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    bytes[8
        + header
        + metadata
            .info(&format!("{LAYER}.weight"))
            .unwrap()
            .data_offsets
            .0] = 0xff;
    sandbox.write("quantized/model.safetensors", bytes);
    train(&sandbox, "run", "model_name_or_path=quantized").fails_with(&[
        "FP8",
        "damaged",
        "not finite",
    ]);

    let sandbox = with_checkpoint("nf4");
    for (quantization, cause) in [
        (json!({"quant_method": "gptq", "bits": 4}), "`gptq`"),
        (
            json!({"quant_method": "compressed-tensors", "format": "pack-quantized"}),
            "compressed-tensors",
        ),
        (Value::Null, "no `quantization_config`"),
    ] {
        let mut config = read_json(sandbox.path("quantized/config.json"));
        config["quantization_config"] = quantization;
        sandbox.write("quantized/config.json", config.to_string());
        train(&sandbox, "run", "model_name_or_path=quantized").fails_with(&[cause]);
    }
}
