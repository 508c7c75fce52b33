//! The kernels' embedded source, and the variants in which each file is compiled.

use include_dir::{Dir, include_dir};

use super::{GpuProperties, tiling::Tiling};

static SOURCE: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/kernels/cuda/source");

/// One source file with one set of compile-time options. There are few, so all can be compiled and tested
/// before training starts.
///
/// A variant with `aligned_bf16` is faster, and needs every activation to be [aligned
/// bf16](super::View::is_aligned_bf16).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelModule {
    Elementwise,
    Rows,
    CrossEntropy,
    Divergence,
    Sample,
    Optimizer,
    Blockwise,
    QuantizedMatmul,
    Activation {
        aligned_bf16: bool,
    },
    Norm {
        aligned_bf16: bool,
    },
    /// A lane holds `vectors` vectors of eight elements of a head.
    AttentionRows {
        aligned_bf16: bool,
        vectors: usize,
    },
    AttentionTiles(Tiling),
    AttentionWide,
    Ragged,
    CausalConv,
    GatedDeltaRule {
        aligned_bf16: bool,
    },
    GatedDeltaRuleBackward {
        aligned_bf16: bool,
    },
}

impl KernelModule {
    /// Every module that a launch on this GPU may need.
    pub fn all(chip: &GpuProperties) -> Vec<Self> {
        let mut all: Vec<Self> = [256, 128, 64]
            .into_iter()
            .filter_map(|head_dim| Tiling::new(chip, head_dim).map(Self::AttentionTiles))
            .collect();
        all.extend([
            Self::AttentionWide,
            Self::Ragged,
            Self::Elementwise,
            Self::Rows,
            Self::CrossEntropy,
            Self::Divergence,
            Self::Sample,
            Self::Optimizer,
            Self::Blockwise,
            Self::QuantizedMatmul,
            Self::CausalConv,
        ]);
        for aligned_bf16 in [false, true] {
            all.extend([
                Self::Activation { aligned_bf16 },
                Self::Norm { aligned_bf16 },
                Self::GatedDeltaRule { aligned_bf16 },
                Self::GatedDeltaRuleBackward { aligned_bf16 },
            ]);
            all.extend([1, 2].map(|vectors| Self::AttentionRows {
                aligned_bf16,
                vectors,
            }));
        }
        all
    }

    /// The name and contents of every source file.
    pub fn files() -> impl Iterator<Item = (&'static str, &'static str)> {
        SOURCE
            .files()
            .filter_map(|file| file.path().to_str().zip(file.contents_utf8()))
    }

    /// The translation unit to compile: the variant's `#define`s, and an `#include` of its file.
    pub fn text(self) -> String {
        let (file, aligned_bf16) = match self {
            Self::Elementwise => ("elementwise", false),
            Self::Rows => ("rows", false),
            Self::CrossEntropy => ("cross_entropy", false),
            Self::Divergence => ("divergence", false),
            Self::Sample => ("sample", false),
            Self::Optimizer => ("optimizer", false),
            Self::Blockwise => ("blockwise", false),
            Self::QuantizedMatmul => ("quantized_matmul", false),
            Self::Activation { aligned_bf16 } => ("activation", aligned_bf16),
            Self::Norm { aligned_bf16 } => ("norm", aligned_bf16),
            Self::AttentionRows { aligned_bf16, .. } => ("attention_rows", aligned_bf16),
            Self::AttentionTiles(_) => ("attention_tiles", true),
            Self::AttentionWide => ("attention_wide", true),
            Self::Ragged => ("ragged", false),
            Self::CausalConv => ("causal_conv", false),
            Self::GatedDeltaRule { aligned_bf16 } => ("gated_delta_rule", aligned_bf16),
            Self::GatedDeltaRuleBackward { aligned_bf16 } => {
                ("gated_delta_rule_backward", aligned_bf16)
            }
        };
        let sizes = match self {
            Self::AttentionTiles(Tiling { panels, stages }) => {
                format!("#define PANELS {panels}\n#define STAGES {stages}\n")
            }
            Self::AttentionRows { vectors, .. } => format!("#define VECTORS {vectors}\n"),
            _ => String::new(),
        };
        format!(
            "#define ALIGNED_BF16 {}\n{sizes}#include \"{file}.cu\"\n",
            u8::from(aligned_bf16)
        )
    }
}
