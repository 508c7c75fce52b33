//! Picks the CPU kernel for each node.

use candle_core::DType;

use super::{
    arguments::{
        accumulator, adamw_step, attend, bounds, first, gradients, head, head_gradients, heads,
        norm, vocab_shard, write_totals,
    },
    generation,
    kernel::Kernel,
    operand::{InputOperand, OutputOperand, float, is_readable},
    quantized, recurrent,
};
use crate::kernels::cpu::{
    Float, activation, adamw, adamw_8bit, attention, clamp,
    elementwise::{self, Write},
    embedding,
    int8::Int8Engine,
    linear_cross_entropy,
    matmul::{self, MatmulEngine},
    rope,
};
use ft_graph::{
    Backward, Binary, Composite, Graph, Node, Op, Primitive, Unary,
    ops::{AdamW8bit, Dropout, EmbeddingLookup, FusedMatmul, Glu, Pool, RmsNorm},
    passes::InPlace,
    random,
};

/// Picks kernels, with a given engine for bf16 matmuls.
#[derive(Clone, Copy)]
pub struct CpuLowering {
    pub bf16: MatmulEngine,
    /// The engine for int8 matmuls, or `None` for the fastest.
    pub int8: Option<Int8Engine>,
}

impl CpuLowering {
    /// The fastest engines of this CPU.
    pub fn best() -> Self {
        Self {
            bf16: MatmulEngine::best(Float::Bf16),
            int8: None,
        }
    }

    /// The tuned kernel for a node or, for a primitive that has none, plain Candle ops.
    pub fn kernel(self, graph: &Graph, node: &Node) -> Option<Kernel> {
        self.tuned(graph, node).or_else(|| match &node.op {
            Op::Primitive(primitive) => Some(Kernel::fallback(primitive.clone())),
            _ => None,
        })
    }

    /// The tuned kernel for a node, if there is one.
    pub fn tuned(self, graph: &Graph, node: &Node) -> Option<Kernel> {
        let dtype = graph
            .shape(*node.inputs.first().unwrap_or(&node.outputs[0]))
            .dtype;
        let mut operands = node.inputs.iter().chain(&node.outputs);
        let can_compute =
            float(dtype).is_some() && operands.all(|&x| is_readable(graph.shape(x).dtype));
        match &node.op {
            Op::Primitive(op) => {
                self.primitive(op, can_compute, graph.shape(node.outputs[0]).dims.len())
            }
            _ if !can_compute && !reads_codes(node) => None,
            Op::Composite(op) => self.forward(op, node.inputs.len(), dtype),
            Op::Backward(op) => self.backward(op, node.inputs.len(), dtype),
        }
    }

    pub fn int8_engine(self) -> Int8Engine {
        self.int8.unwrap_or_else(|| Int8Engine::available()[0])
    }

    pub fn engine(self, precision: DType) -> MatmulEngine {
        if precision == DType::BF16 {
            self.bf16
        } else {
            MatmulEngine::best(Float::F32)
        }
    }

    /// The kernel for a primitive, where `rank` is the output's number of axes. If `can_compute` is
    /// false, the operands have a dtype that kernels cannot do arithmetic in, and only copies have
    /// a kernel.
    fn primitive(self, op: &Primitive, can_compute: bool, rank: usize) -> Option<Kernel> {
        let write = |input: usize, mode| {
            Kernel::new(move |x, y| elementwise::write(x[input].matrix(), y[0].matrix(), mode))
        };
        Some(match *op {
            Primitive::Reshape(_) | Primitive::Detach => Kernel::new(|_, _| ()).in_place([0]),
            Primitive::Fill(_, 0.0) => Kernel::new(|_, y| y[0].bytes.fill(0)),
            Primitive::Fill(ref shape, value) if shape.dtype == DType::F32 => {
                Kernel::new(move |_, y| y[0].elements().fill(value as f32))
            }
            Primitive::Rank => Kernel::fallible(|world, _, y| {
                y[0].elements()[0] = world.rank() as u32;
                Ok(())
            }),
            Primitive::Collective(collective) => Kernel::collective(collective),
            Primitive::Offload | Primitive::Reload => {
                Kernel::new(|x, y| elementwise::copy(x[0].bytes, y[0].bytes))
            }
            Primitive::Slice { axis, start, .. } => Kernel::new(move |x, y| {
                let [from, to] = [&x[0].shape, &y[0].shape].map(|it| it.bytes_from_axis(axis));
                let skipped = from / x[0].shape.dims[axis] * start;
                elementwise::copy_runs(to, (&x[0].bytes[skipped..], from), (y[0].bytes, to));
            }),
            Primitive::Concat { axis } => Kernel::new(move |x, y| {
                let to = y[0].shape.bytes_from_axis(axis);
                x.iter().fold(0, |at, part| {
                    let run = part.shape.bytes_from_axis(axis);
                    elementwise::copy_runs(run, (part.bytes, run), (&mut y[0].bytes[at..], to));
                    at + run
                });
            }),
            Primitive::Broadcast(_) if rank == 2 => Kernel::new(|x, y| {
                let [given, wanted] = [x[0].shape, y[0].shape].map(|it| [it.dims[0], it.dims[1]]);
                elementwise::broadcast(x[0].bytes, given, y[0].bytes, wanted)
            }),
            _ if !can_compute => return None,
            // Overwrite the second operand. The first, often a residual, is likelier to be read
            // again.
            Primitive::Binary(Binary::Add) => write(0, Write::Add).in_place([1]),
            Primitive::Binary(function) => Kernel::new(move |x, y| {
                elementwise::binary(function, [x[0].matrix(), x[1].matrix()], y[0].matrix())
            }),
            Primitive::Scale(factor) => Kernel::new(move |x, y| {
                elementwise::scale(x[0].matrix(), factor as f32, y[0].matrix())
            }),
            Primitive::Unary(Unary::Tanh) => {
                Kernel::new(|x, y| elementwise::tanh(x[0].matrix(), y[0].matrix()))
            }
            Primitive::Convert(to) if to.is_float() => write(0, Write::Replace),
            Primitive::Dot(dot) if rank == 2 => self.matmuls(dot.into()),
            Primitive::Transpose(0, 1) if rank == 2 => Kernel::new(|x, y| {
                elementwise::write(x[0].matrix(), y[0].matrix().t(), Write::Replace)
            }),
            Primitive::Gather => gather(1.0),
            Primitive::Scatter => Kernel::new(|x, y| {
                embedding::scatter(x[2].matrix(), x[1].elements(), y[0].matrix())
            })
            .in_place([0]),
            _ => return None,
        })
    }

    fn forward(self, op: &Composite, inputs: usize, dtype: DType) -> Option<Kernel> {
        let engine = self.engine(dtype);
        let normalise =
            |op| Kernel::new(move |x, y| norm(op, x).forward(x[0].matrix(), y[0].matrix()));
        Some(match *op {
            Composite::FusedMatmul(ref op) => self.matmuls(op.clone()),
            Composite::RmsNorm(op) => normalise(op),
            Composite::LayerNorm(op) => normalise(op.scaling()),
            Composite::Rope(op) => Kernel::new(move |x, y| {
                rope::rotate(op, y[0].matrix(), x[1].matrix(), x[2].elements())
            })
            .in_place([0]),
            Composite::Activation(function) | Composite::Glu(Glu(function)) => {
                Kernel::new(move |x, y| {
                    let up = x.get(1).map(InputOperand::matrix);
                    activation::forward(function, x[0].matrix(), up, y[0].matrix())
                })
            }
            Composite::Attention(op) => Kernel::new(move |x, y| {
                let [out, lse] = first(y).map(OutputOperand::matrix);
                attend(op, engine, x).forward(out, lse);
            }),
            Composite::LinearCrossEntropy(op) => Kernel::new(move |x, y| {
                write_totals(
                    linear_cross_entropy::run(
                        head(op, engine, x),
                        self.int8_head(&x[3..]),
                        Default::default(),
                    ),
                    y,
                )
            }),
            Composite::VocabParallelLogProbs(op) => Kernel::new(move |x, y| {
                let (stats, saved) = y.split_at_mut(1);
                let saved = saved.first_mut().map(OutputOperand::matrix);
                vocab_shard(op, engine, x, self.int8_head(&x[4..]))
                    .forward(stats[0].matrix(), saved)
            }),
            Composite::LinearDivergence(op) => Kernel::new(move |x, y| {
                heads(op, engine, x).run(first(y).map(OutputOperand::elements), None)
            }),
            Composite::EmbeddingLookup(EmbeddingLookup { scale, .. }) => gather(scale),
            Composite::Clamp(_) => {
                Kernel::new(|x, y| clamp::run(x[0].matrix(), bounds(x), None, y[0].matrix()))
            }
            Composite::Pool(Pool { scale, .. }) => Kernel::new(move |x, y| {
                y[0].bytes.fill(0);
                embedding::scatter_add(x[0].matrix(), x[1].elements(), scale, None, y[0].matrix())
            }),
            Composite::Dropout(Dropout { rate, salt }) => Kernel::new(move |x, y| {
                let first = x.get(2).map_or(0, |first| first.elements::<u32>()[0]);
                let draw = move |key, at: u32| random::uniform(random::fold(key, salt), first + at);
                elementwise::dropout(x[0].matrix(), x[1].elements(), rate, draw, y[0].matrix())
            }),
            Composite::GlobalNorm(_) => Kernel::new(|x, y| {
                let tensors: Vec<&[f32]> = x.iter().map(InputOperand::elements).collect();
                y[0].elements()[0] = adamw::sum_of_squares(&tensors).sqrt() as f32;
            }),
            Composite::AdamW(op) => Kernel::new(move |x, y| match adamw_step(op, x) {
                Some(step) => step.apply(first(y).map(OutputOperand::elements)),
                None => y[1].bytes.fill(0),
            })
            .in_place(0..4),
            Composite::AdamW8bit(AdamW8bit(op)) => Kernel::new(move |x, y| {
                let Some(step) = adamw_step(op, x) else {
                    return y[1].bytes.fill(0);
                };
                let [weight, gradient, m, m_scales, v, v_scales] = first(y);
                let moments = [
                    (m.elements(), m_scales.elements()),
                    (v.elements(), v_scales.elements()),
                ];
                adamw_8bit::apply(step, [weight.elements(), gradient.elements()], moments);
            })
            .in_place(0..6),
            Composite::CausalConv(op) => recurrent::conv_forward(op, inputs),
            Composite::GatedDeltaRule(op) => recurrent::rule_forward(op, inputs)?,
            Composite::Dequantize(op) => quantized::dequantize(op),
            Composite::DequantizeMatmul(op) => {
                quantized::dequantize_matmul(op, self.engine(op.weight.dtype), inputs)
            }
            Composite::QuantizeWeight(op) => quantized::quantize_weight(op)?,
            Composite::QuantizedMatmul(op) => {
                quantized::quantized_matmul(op, self.int8_engine(), inputs)?
            }
            Composite::PagedAttention(op) => generation::paged_attention(op, engine),
            Composite::Sample(op) => generation::sample(op),
            // Only the GPU backend runs the pass that emits these ops.
            Composite::RmsNormAdd(_) | Composite::RmsNormRope(_) => return None,
        })
    }

    fn backward(self, backward: &Backward, inputs: usize, dtype: DType) -> Option<Kernel> {
        let (op, engine, wants) = (&backward.forward, self.engine(dtype), backward.clone());
        let mut kernel = match *op {
            Composite::Activation(function) | Composite::Glu(Glu(function)) => {
                let kernel = Kernel::new(move |x, y| {
                    let (gate, up) = y.split_at_mut(1);
                    let up = up.first_mut().map(OutputOperand::matrix);
                    activation::backward(function, gate[0].matrix(), up, x[wants.arity].matrix());
                });
                kernel.in_place(0..backward.arity)
            }
            Composite::Attention(op) => Kernel::new(move |x, y| {
                let [dq, dk, dv] = first(y).map(OutputOperand::matrix);
                let [out, lse, d_out] = [4, 5, 6].map(|input| x[input].matrix());
                attend(op, engine, x).backward(
                    out,
                    lse,
                    d_out,
                    attention::AttentionGradients { dq, dk, dv },
                );
            }),
            Composite::Clamp(_) if wants.wanted.iter().any(|it| it.input > 0) => return None,
            Composite::Clamp(_) => Kernel::new(move |x, y| {
                if let [Some(dx)] = gradients(&wants, y) {
                    let (dy, dx) = (x[3].matrix(), accumulator(dx).matrix());
                    clamp::run(x[0].matrix(), bounds(x), Some(dy), dx);
                }
            }),
            Composite::CausalConv(op) => Kernel::new(move |x, y| {
                let [dx, d_weight] = gradients(&wants, y);
                let dx = dx.map(|(dx, mode)| (dx.matrix(), mode));
                let d_weight = d_weight.map(|sum| accumulator(sum).elements());
                let dy = x[wants.arity].matrix();
                recurrent::conv(op, x).backward(dy, dx, d_weight.unwrap_or_default());
            }),
            Composite::GatedDeltaRule(op) => recurrent::rule_backward(op)?,
            Composite::RmsNorm(op) => norm_backward(op, wants),
            Composite::LayerNorm(op) => norm_backward(op.scaling(), wants),
            Composite::LinearCrossEntropy(op) => Kernel::new(move |x, y| {
                let (y, totals) = y.split_at_mut(wants.wanted.len());
                let gradients = head_gradients(&wants, x[wants.arity].elements()[0], y);
                let int8 = self.int8_head(&x[3..wants.arity]);
                write_totals(
                    linear_cross_entropy::run(head(op, engine, x), int8, gradients),
                    totals,
                );
            }),
            Composite::VocabParallelLogProbs(op) => Kernel::new(move |x, y| {
                let gradients = head_gradients(&wants, 1.0, y);
                let (x, saved) = x.split_at(wants.arity);
                let shard = vocab_shard(op, engine, x, self.int8_head(&x[4..]));
                let [stats, next] = [0, 1].map(|at| saved[at].matrix());
                if !op.saves_weighted_rows {
                    shard.backward(stats, next, gradients);
                } else if let Some(d_hidden) = gradients.hidden {
                    shard.backward_from_saved([stats, next, saved[2].matrix()], d_hidden);
                }
            }),
            Composite::LinearDivergence(op) => Kernel::new(move |x, y| {
                let (y, results) = y.split_at_mut(wants.wanted.len());
                let backward = (x[wants.arity].elements(), head_gradients(&wants, 1.0, y));
                heads(op, engine, x)
                    .run(first(results).map(OutputOperand::elements), Some(backward))
            }),
            Composite::EmbeddingLookup(EmbeddingLookup {
                scale, padding_idx, ..
            }) => Kernel::new(move |x, y| {
                if let [Some(table)] = gradients(&wants, y) {
                    embedding::scatter_add(
                        x[2].matrix(),
                        x[1].elements(),
                        scale,
                        padding_idx,
                        accumulator(table).matrix(),
                    );
                }
            }),
            // Only the GPU backend runs the pass that emits this op.
            Composite::RmsNormRope(_) => return None,
            // Autodiff emits no backward op for these ops.
            Composite::AdamW(_)
            | Composite::AdamW8bit(_)
            | Composite::Dequantize(_)
            | Composite::DequantizeMatmul(_)
            | Composite::QuantizeWeight(_)
            | Composite::QuantizedMatmul(_)
            | Composite::Dropout(_)
            | Composite::FusedMatmul(_)
            | Composite::GlobalNorm(_)
            | Composite::PagedAttention(_)
            | Composite::Pool(_)
            | Composite::RmsNormAdd(_)
            | Composite::Rope(_)
            | Composite::Sample(_) => return None,
        };
        kernel.in_place.extend(InPlace::totals(backward, inputs));
        Some(kernel)
    }

    fn int8_head<'a>(self, x: &[InputOperand<'a>]) -> Option<linear_cross_entropy::Int8Head<'a>> {
        quantized::int8_head(|| self.int8_engine(), x)
    }

    fn matmuls(self, op: FusedMatmul) -> Kernel {
        let engine = self.engine(op.precision);
        let addend = op.has_addend.then_some(op.operand_count());
        let mode = if op.has_addend {
            Write::Add
        } else {
            Write::Replace
        };
        let kernel = Kernel::new(move |x, y| {
            let operand = |input: usize| {
                let matrix = x[input].matrix();
                if op.transposed[input / 2][input % 2] {
                    matrix.t()
                } else {
                    matrix
                }
            };
            let terms: Vec<_> = (0..op.transposed.len())
                .map(|term| (operand(2 * term), operand(2 * term + 1)))
                .collect();
            matmul::matmul(engine, &terms, op.scale as f32, y[0].matrix(), mode);
        });
        kernel.in_place(addend)
    }
}

/// Whether the op's definition says that its u8 operands hold quantised codes.
fn reads_codes(node: &Node) -> bool {
    use Composite::*;
    matches!(
        node.op.composite(),
        Some(
            AdamW8bit(_)
                | Dequantize(_)
                | DequantizeMatmul(_)
                | LinearCrossEntropy(_)
                | QuantizeWeight(_)
                | QuantizedMatmul(_)
                | VocabParallelLogProbs(_)
        )
    )
}

fn gather(scale: f32) -> Kernel {
    Kernel::new(move |x, y| embedding::gather(x[0].matrix(), x[1].elements(), scale, y[0].matrix()))
}

fn norm_backward(op: RmsNorm, wants: Backward) -> Kernel {
    Kernel::new(move |x, y| {
        let [dx, totals @ ..] = gradients::<3>(&wants, y);
        let dx = dx.map(|(dx, mode)| (dx.matrix(), mode));
        let totals = totals.map(|sum| {
            sum.map(|sum| accumulator(sum).elements())
                .unwrap_or_default()
        });
        let (inputs, dy) = (&x[..wants.arity], x[wants.arity].matrix());
        norm(op, inputs).backward(x[0].matrix(), dy, dx, totals);
    })
}
