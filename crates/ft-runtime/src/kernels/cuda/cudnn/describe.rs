//! Turns a graph into cuDNN's backend descriptors.

use anyhow::{Result, bail};

use super::{
    ffi::{Attribute::*, *},
    graph::{Element, Graph, Operation, Pointwise, Storage, TensorId, TensorLayout},
};

/// Creates the descriptor of a whole graph, for the device of `handle` if there is one.
pub fn operation_graph(
    descriptors: &mut Descriptors,
    graph: &Graph,
    handle: Option<cudnnHandle_t>,
) -> Result<Descriptor> {
    let mut writer = Writer {
        descriptors,
        graph,
        handle,
        tensors: Vec::new(),
    };
    for (id, layout) in graph.tensors.iter().enumerate() {
        let tensor = writer.tensor(id, layout)?;
        writer.tensors.push(tensor);
    }
    writer.operations(&graph.operations)
}

struct Writer<'a> {
    descriptors: &'a mut Descriptors,
    graph: &'a Graph,
    handle: Option<cudnnHandle_t>,
    tensors: Vec<Descriptor>,
}

fn data_type(element: Element) -> Attribute {
    let constant = match element {
        Element::Bf16 => DATA_BFLOAT16,
        Element::F32 => DATA_FLOAT,
        Element::I32 => DATA_INT32,
        Element::I64 => DATA_INT64,
        Element::Bool => DATA_BOOLEAN,
    };
    Enum(TYPE_DATA_TYPE, constant)
}

impl Writer<'_> {
    fn tensor(&mut self, id: TensorId, layout: &TensorLayout) -> Result<Descriptor> {
        let mut attributes = vec![
            (ATTR_TENSOR_DATA_TYPE, data_type(layout.element)),
            (ATTR_TENSOR_DIMENSIONS, Attribute::integers(layout.dims)),
            (ATTR_TENSOR_STRIDES, Attribute::integers(layout.strides)),
            (ATTR_TENSOR_UNIQUE_ID, Attribute::integers([id])),
            (ATTR_TENSOR_BYTE_ALIGNMENT, Attribute::integers([16])),
            (
                ATTR_TENSOR_IS_VIRTUAL,
                Flag(layout.storage == Storage::Virtual),
            ),
            (
                ATTR_TENSOR_IS_BY_VALUE,
                Flag(layout.storage == Storage::Host),
            ),
        ];
        attributes.extend(self.named([(ATTR_TENSOR_RAGGED_OFFSET_DESC, layout.offsets)]));
        self.descriptors
            .build(BACKEND_TENSOR_DESCRIPTOR, attributes)
    }

    /// An attribute for each of these tensors that is present.
    fn named<const N: usize>(
        &self,
        tensors: [(Constant, impl Into<Option<TensorId>>); N],
    ) -> Vec<(Constant, Attribute)> {
        let present = (tensors.into_iter()).filter_map(|(name, id)| Some((name, id.into()?)));
        present
            .map(|(name, id)| (name, One(self.tensors[id])))
            .collect()
    }

    fn operations(&mut self, operations: &[(Operation, TensorId)]) -> Result<Descriptor> {
        let operations = (operations.iter()).map(|(operation, y)| self.operation(operation, *y));
        let mut attributes = vec![(
            ATTR_OPERATIONGRAPH_OPS,
            Many(operations.collect::<Result<_>>()?),
        )];
        attributes.extend(
            self.handle
                .map(|it| (ATTR_OPERATIONGRAPH_HANDLE, Handle(it))),
        );
        self.descriptors
            .build(BACKEND_OPERATIONGRAPH_DESCRIPTOR, attributes)
    }

    fn operation(&mut self, operation: &Operation, y: TensorId) -> Result<Descriptor> {
        let (kind, attributes) = match *operation {
            Operation::Pointwise(function, ref x) => (
                BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
                self.pointwise(function, x, y)?,
            ),
            Operation::Matmul([a, b], [m, n, k]) => {
                let precision = vec![(ATTR_MATMUL_COMP_TYPE, data_type(Element::F32))];
                let matmul = self
                    .descriptors
                    .build(BACKEND_MATMUL_DESCRIPTOR, precision)?;
                let mut attributes = self.named([
                    (ATTR_OPERATION_MATMUL_ADESC, Some(a)),
                    (ATTR_OPERATION_MATMUL_BDESC, Some(b)),
                    (ATTR_OPERATION_MATMUL_CDESC, Some(y)),
                    (ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, m),
                    (ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, n),
                    (ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, k),
                ]);
                attributes.push((ATTR_OPERATION_MATMUL_DESC, One(matmul)));
                (BACKEND_OPERATION_MATMUL_DESCRIPTOR, attributes)
            }
            Operation::Sum(x) => {
                let sum = vec![
                    (ATTR_REDUCTION_COMP_TYPE, data_type(Element::F32)),
                    (
                        ATTR_REDUCTION_OPERATOR,
                        Enum(TYPE_REDUCTION_OPERATOR_TYPE, REDUCE_TENSOR_ADD),
                    ),
                ];
                let sum = self.descriptors.build(BACKEND_REDUCTION_DESCRIPTOR, sum)?;
                let mut attributes = self.named([
                    (ATTR_OPERATION_REDUCTION_XDESC, x),
                    (ATTR_OPERATION_REDUCTION_YDESC, y),
                ]);
                attributes.push((ATTR_OPERATION_REDUCTION_DESC, One(sum)));
                (BACKEND_OPERATION_REDUCTION_DESCRIPTOR, attributes)
            }
            Operation::Transpose(x) => {
                let mut attributes = self.named([
                    (ATTR_OPERATION_RESHAPE_XDESC, x),
                    (ATTR_OPERATION_RESHAPE_YDESC, y),
                ]);
                attributes.push((
                    ATTR_OPERATION_RESHAPE_MODE,
                    Enum(TYPE_RESHAPE_MODE, RESHAPE_VIEW_ONLY),
                ));
                (BACKEND_OPERATION_RESHAPE_DESCRIPTOR, attributes)
            }
            Operation::BandMask {
                scores,
                fill,
                window,
            } => {
                let mut attributes = self.named([
                    (ATTR_OPERATION_DIAGONAL_BAND_MASK_XDESC, Some(scores)),
                    (ATTR_OPERATION_DIAGONAL_BAND_MASK_BDESC, Some(fill)),
                    (ATTR_OPERATION_DIAGONAL_BAND_MASK_LEFT_BOUND_DESC, window),
                    (ATTR_OPERATION_DIAGONAL_BAND_MASK_YDESC, Some(y)),
                ]);
                let comparison = window.map_or(POINTWISE_CMP_GE, |_| POINTWISE_CMP_GT);
                attributes.push((
                    ATTR_OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE,
                    Enum(TYPE_POINTWISE_MODE, comparison),
                ));
                (BACKEND_OPERATION_DIAGONAL_BAND_MASK_DESCRIPTOR, attributes)
            }
            Operation::Attention {
                qkv,
                scale,
                lengths,
                ref masks,
                softmax,
                lse,
            } => {
                let softmax = self.named([
                    (ATTR_OPERATION_SOFTMAX_XDESC, softmax[0]),
                    (ATTR_OPERATION_SOFTMAX_YDESC, softmax[1]),
                    (ATTR_OPERATION_SOFTMAX_STATS_DESC, lse),
                ]);
                let softmax =
                    (self.descriptors).build(BACKEND_OPERATION_SOFTMAX_DESCRIPTOR, softmax)?;
                let mut attributes = self.named([
                    (ATTR_OPERATION_SDPA_FWD_QDESC, qkv[0]),
                    (ATTR_OPERATION_SDPA_FWD_KDESC, qkv[1]),
                    (ATTR_OPERATION_SDPA_FWD_VDESC, qkv[2]),
                    (ATTR_OPERATION_SDPA_FWD_ODESC, y),
                    (ATTR_OPERATION_SDPA_FWD_SCALEDESC, scale),
                    (ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC, lengths[0]),
                    (ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC, lengths[1]),
                ]);
                attributes.push((ATTR_OPERATION_SDPA_FWD_SOFTMAX_DESC, One(softmax)));
                attributes.extend(self.subgraph(masks)?);
                (BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, attributes)
            }
        };
        self.descriptors.build(kind, attributes)
    }

    /// The attributes that apply these masks to the forward pass's scores.
    fn subgraph(&mut self, masks: &[(Operation, TensorId)]) -> Result<Vec<(Constant, Attribute)>> {
        let (input, output) = match (masks.first(), masks.last()) {
            (Some(&(Operation::BandMask { scores, .. }, _)), Some(last)) => (scores, last.1),
            (None, _) => return Ok(Vec::new()),
            _ => bail!("only band masks can be applied to attention's scores"),
        };
        Ok(vec![
            (
                ATTR_OPERATION_SDPA_FWD_SUBGRAPH,
                One(self.operations(masks)?),
            ),
            (
                ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID,
                Attribute::integers([input]),
            ),
            (
                ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID,
                Attribute::integers([output]),
            ),
        ])
    }

    fn pointwise(
        &mut self,
        function: Pointwise,
        x: &[TensorId],
        y: TensorId,
    ) -> Result<Vec<(Constant, Attribute)>> {
        let mode = match function {
            Pointwise::Identity => POINTWISE_IDENTITY,
            Pointwise::Exp => POINTWISE_EXP,
            Pointwise::Mul => POINTWISE_MUL,
            Pointwise::Sub => POINTWISE_SUB,
            Pointwise::Less => POINTWISE_CMP_LT,
            Pointwise::And => POINTWISE_LOGICAL_AND,
            Pointwise::Select => POINTWISE_BINARY_SELECT,
            Pointwise::Index(_) => POINTWISE_GEN_INDEX,
        };
        let precision = match self.graph.tensors[y].element {
            Element::Bf16 => Element::F32,
            element => element,
        };
        let mut settings = vec![
            (ATTR_POINTWISE_MODE, Enum(TYPE_POINTWISE_MODE, mode)),
            (ATTR_POINTWISE_MATH_PREC, data_type(precision)),
        ];
        if let Pointwise::Index(axis) = function {
            settings.push((ATTR_POINTWISE_AXIS, Attribute::integers([axis])));
        }
        let settings = self
            .descriptors
            .build(BACKEND_POINTWISE_DESCRIPTOR, settings)?;
        let mut attributes = vec![(ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, One(settings))];
        attributes.extend(self.named([
            (ATTR_OPERATION_POINTWISE_XDESC, Some(x[0])),
            (ATTR_OPERATION_POINTWISE_BDESC, x.get(1).copied()),
            (ATTR_OPERATION_POINTWISE_TDESC, x.get(2).copied()),
            (ATTR_OPERATION_POINTWISE_YDESC, Some(y)),
        ]));
        Ok(attributes)
    }
}
