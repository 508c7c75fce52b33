//! The part of cuDNN's backend API that is used. A test checks it against `cudnn_graph.h`.
#![allow(unsafe_code, non_camel_case_types)]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

use anyhow::{Result, bail};

use crate::dynamic_library::dynamic_library;

/// A value of one of the header's enums. It is a plain integer, since a newer cuDNN may return a value
/// that a Rust enum would lack.
pub type Constant = c_int;
pub type Descriptor = cudnnBackendDescriptor_t;

macro_rules! types {
    ($($name:ident = $rust:ty;)*) => {
        $(pub type $name = $rust;)*
        /// Each type's name and size.
        #[cfg(test)]
        pub const TYPES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$rust>()),)*];
    };
}

types! {
    cudnnStatus_t = Constant;
    cudnnBackendDescriptorType_t = Constant;
    cudnnBackendAttributeName_t = Constant;
    cudnnBackendAttributeType_t = Constant;
    cudnnBackendDescriptor_t = *mut c_void;
    cudnnHandle_t = *mut c_void;
    cudaStream_t = *mut c_void;
}

macro_rules! constants {
    ($($(#[$when:meta])? $name:ident = $value:literal,)*) => {
        $($(#[$when])? pub const $name: Constant = $value;)*
        /// Each constant's name, without the header's prefix `CUDNN_`, and its value.
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, Constant)] = &[$((stringify!($name), $name),)*];
    };
}

constants! {
    ATTR_POINTWISE_MODE = 0,
    ATTR_POINTWISE_MATH_PREC = 1,
    ATTR_POINTWISE_AXIS = 9,
    ATTR_ENGINEHEUR_MODE = 200,
    ATTR_ENGINEHEUR_OPERATION_GRAPH = 201,
    ATTR_ENGINEHEUR_RESULTS = 202,
    ATTR_ENGINEHEUR_DEVICEPROP = 204,
    ATTR_ENGINECFG_ENGINE = 300,
    ATTR_ENGINECFG_KNOB_CHOICES = 302,
    ATTR_ENGINECFG_WORKSPACE_SIZE = 303,
    ATTR_EXECUTION_PLAN_HANDLE = 400,
    ATTR_EXECUTION_PLAN_ENGINE_CONFIG = 401,
    ATTR_EXECUTION_PLAN_WORKSPACE_SIZE = 402,
    ATTR_EXECUTION_PLAN_DEVICEPROP = 407,
    ATTR_KNOB_CHOICE_KNOB_TYPE = 600,
    ATTR_KNOB_CHOICE_KNOB_VALUE = 601,
    ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR = 750,
    ATTR_OPERATION_POINTWISE_XDESC = 751,
    ATTR_OPERATION_POINTWISE_BDESC = 752,
    ATTR_OPERATION_POINTWISE_YDESC = 753,
    ATTR_OPERATION_POINTWISE_TDESC = 758,
    ATTR_OPERATIONGRAPH_HANDLE = 800,
    ATTR_OPERATIONGRAPH_OPS = 801,
    ATTR_TENSOR_BYTE_ALIGNMENT = 900,
    ATTR_TENSOR_DATA_TYPE = 901,
    ATTR_TENSOR_DIMENSIONS = 902,
    ATTR_TENSOR_STRIDES = 903,
    ATTR_TENSOR_UNIQUE_ID = 906,
    ATTR_TENSOR_IS_VIRTUAL = 907,
    ATTR_TENSOR_IS_BY_VALUE = 908,
    ATTR_TENSOR_RAGGED_OFFSET_DESC = 913,
    ATTR_VARIANT_PACK_UNIQUE_IDS = 1000,
    ATTR_VARIANT_PACK_DATA_POINTERS = 1001,
    ATTR_VARIANT_PACK_WORKSPACE = 1003,
    ATTR_ENGINE_OPERATION_GRAPH = 1300,
    ATTR_ENGINE_GLOBAL_INDEX = 1301,
    ATTR_ENGINE_DEVICEPROP = 1307,
    ATTR_MATMUL_COMP_TYPE = 1500,
    ATTR_OPERATION_MATMUL_ADESC = 1520,
    ATTR_OPERATION_MATMUL_BDESC = 1521,
    ATTR_OPERATION_MATMUL_CDESC = 1522,
    ATTR_OPERATION_MATMUL_DESC = 1523,
    ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC = 1525,
    ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC = 1526,
    ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC = 1527,
    ATTR_REDUCTION_OPERATOR = 1600,
    ATTR_REDUCTION_COMP_TYPE = 1601,
    ATTR_OPERATION_REDUCTION_XDESC = 1610,
    ATTR_OPERATION_REDUCTION_YDESC = 1611,
    ATTR_OPERATION_REDUCTION_DESC = 1612,
    ATTR_OPERATION_RESHAPE_XDESC = 2200,
    ATTR_OPERATION_RESHAPE_YDESC = 2201,
    ATTR_OPERATION_RESHAPE_MODE = 2202,
    #[cfg(test)] ATTR_DEVICEPROP_JSON_REPRESENTATION = 2702,
    ATTR_OPERATION_SDPA_FWD_QDESC = 2800,
    ATTR_OPERATION_SDPA_FWD_KDESC = 2801,
    ATTR_OPERATION_SDPA_FWD_VDESC = 2802,
    ATTR_OPERATION_SDPA_FWD_ODESC = 2803,
    ATTR_OPERATION_SDPA_FWD_SCALEDESC = 2805,
    ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC = 2809,
    ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC = 2810,
    ATTR_OPERATION_SDPA_FWD_SUBGRAPH = 2811,
    ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID = 2812,
    ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID = 2813,
    ATTR_OPERATION_SDPA_FWD_SOFTMAX_DESC = 2814,
    ATTR_OPERATION_DIAGONAL_BAND_MASK_XDESC = 3000,
    ATTR_OPERATION_DIAGONAL_BAND_MASK_LEFT_BOUND_DESC = 3003,
    ATTR_OPERATION_DIAGONAL_BAND_MASK_BDESC = 3005,
    ATTR_OPERATION_DIAGONAL_BAND_MASK_YDESC = 3006,
    ATTR_OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE = 3007,
    ATTR_OPERATION_SOFTMAX_XDESC = 3100,
    ATTR_OPERATION_SOFTMAX_YDESC = 3101,
    ATTR_OPERATION_SOFTMAX_STATS_DESC = 3102,
    BACKEND_POINTWISE_DESCRIPTOR = 0,
    BACKEND_ENGINE_DESCRIPTOR = 2,
    BACKEND_ENGINECFG_DESCRIPTOR = 3,
    BACKEND_ENGINEHEUR_DESCRIPTOR = 4,
    BACKEND_EXECUTION_PLAN_DESCRIPTOR = 5,
    BACKEND_KNOB_CHOICE_DESCRIPTOR = 7,
    BACKEND_OPERATION_POINTWISE_DESCRIPTOR = 13,
    BACKEND_OPERATIONGRAPH_DESCRIPTOR = 15,
    BACKEND_VARIANT_PACK_DESCRIPTOR = 16,
    BACKEND_TENSOR_DESCRIPTOR = 17,
    BACKEND_MATMUL_DESCRIPTOR = 18,
    BACKEND_OPERATION_MATMUL_DESCRIPTOR = 19,
    BACKEND_REDUCTION_DESCRIPTOR = 21,
    BACKEND_OPERATION_REDUCTION_DESCRIPTOR = 22,
    BACKEND_OPERATION_RESHAPE_DESCRIPTOR = 31,
    #[cfg(test)] BACKEND_DEVICEPROP_DESCRIPTOR = 38,
    BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR = 41,
    BACKEND_OPERATION_DIAGONAL_BAND_MASK_DESCRIPTOR = 44,
    BACKEND_OPERATION_SOFTMAX_DESCRIPTOR = 45,
    DATA_FLOAT = 0,
    DATA_INT32 = 4,
    DATA_BFLOAT16 = 9,
    DATA_INT64 = 10,
    DATA_BOOLEAN = 11,
    HEUR_MODE_A = 3,
    KNOB_TYPE_STAGES = 14,
    KNOB_TYPE_KERNEL_CFG = 24,
    KNOB_TYPE_TILE_CGA_M = 27,
    KNOB_TYPE_STREAM_K = 38,
    KNOB_TYPE_TILE_M = 40,
    KNOB_TYPE_TILE_N = 41,
    POINTWISE_MUL = 1,
    POINTWISE_SUB = 9,
    POINTWISE_EXP = 13,
    POINTWISE_IDENTITY = 21,
    POINTWISE_CMP_GT = 302,
    POINTWISE_CMP_GE = 303,
    POINTWISE_CMP_LT = 304,
    POINTWISE_LOGICAL_AND = 400,
    POINTWISE_GEN_INDEX = 501,
    POINTWISE_BINARY_SELECT = 601,
    REDUCE_TENSOR_ADD = 0,
    RESHAPE_VIEW_ONLY = 0,
    STATUS_SUCCESS = 0,
    TYPE_HANDLE = 0,
    TYPE_DATA_TYPE = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INT64 = 3,
    TYPE_VOID_PTR = 6,
    TYPE_HEUR_MODE = 8,
    TYPE_KNOB_TYPE = 9,
    TYPE_POINTWISE_MODE = 14,
    TYPE_BACKEND_DESCRIPTOR = 15,
    TYPE_REDUCTION_OPERATOR_TYPE = 18,
    #[cfg(test)] TYPE_CHAR = 24,
    TYPE_RESHAPE_MODE = 31,
}

dynamic_library! {
    Api {
        fn cudnnGetVersion() -> usize;
        fn cudnnGetCudartVersion() -> usize;
        fn cudnnGetErrorString(cudnnStatus_t) -> *const c_char;
        fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
        fn cudnnCreate(*mut cudnnHandle_t) -> cudnnStatus_t;
        fn cudnnDestroy(cudnnHandle_t) -> cudnnStatus_t;
        fn cudnnSetStream(cudnnHandle_t, cudaStream_t) -> cudnnStatus_t;
        fn cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, *mut cudnnBackendDescriptor_t) -> cudnnStatus_t;
        fn cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t) -> cudnnStatus_t;
        fn cudnnBackendSetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, i64, *const c_void) -> cudnnStatus_t;
        fn cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, i64, *mut i64, *mut c_void) -> cudnnStatus_t;
        fn cudnnBackendFinalize(cudnnBackendDescriptor_t) -> cudnnStatus_t;
        fn cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) -> cudnnStatus_t;
    }
}

impl Api {
    /// The version as `major * 10000 + minor * 100 + patch`.
    pub fn version(&self) -> usize {
        // SAFETY: `cudnnGetVersion` takes no arguments.
        unsafe { (self.cudnnGetVersion)() }
    }

    pub fn check(&self, status: cudnnStatus_t) -> Result<()> {
        if status == STATUS_SUCCESS {
            return Ok(());
        }
        let mut detail = [0_u8; 1024];
        // SAFETY: the first call writes no more than it is told to, which leaves the last byte zero. The
        // second returns a static string for any status.
        let name = unsafe {
            (self.cudnnGetLastErrorString)(detail.as_mut_ptr().cast(), detail.len() - 1);
            CStr::from_ptr((self.cudnnGetErrorString)(status))
        };
        let [name, detail] =
            [name, CStr::from_bytes_until_nul(&detail)?].map(CStr::to_string_lossy);
        bail!("{name}: {}", detail.trim())
    }
}

/// The value of a descriptor's attribute.
pub enum Attribute {
    Integers(Vec<i64>),
    Flag(bool),
    /// The type of one of the header's enums, and a value of it.
    Enum(Constant, Constant),
    One(Descriptor),
    Many(Vec<Descriptor>),
    Pointers(Vec<u64>),
    Handle(cudnnHandle_t),
    #[cfg(test)]
    Text(String),
}

impl Attribute {
    pub fn integers(numbers: impl IntoIterator<Item = usize>) -> Self {
        Self::Integers(numbers.into_iter().map(|number| number as i64).collect())
    }

    /// The elements' type, their number and their address.
    fn raw(&self) -> (Constant, usize, *const c_void) {
        match self {
            Self::Integers(all) => (TYPE_INT64, all.len(), all.as_ptr().cast()),
            Self::Flag(flag) => (TYPE_BOOLEAN, 1, ptr::from_ref(flag).cast()),
            Self::Enum(kind, value) => (*kind, 1, ptr::from_ref(value).cast()),
            Self::One(one) => (TYPE_BACKEND_DESCRIPTOR, 1, ptr::from_ref(one).cast()),
            Self::Many(all) => (TYPE_BACKEND_DESCRIPTOR, all.len(), all.as_ptr().cast()),
            Self::Pointers(all) => (TYPE_VOID_PTR, all.len(), all.as_ptr().cast()),
            Self::Handle(handle) => (TYPE_HANDLE, 1, ptr::from_ref(handle).cast()),
            #[cfg(test)]
            Self::Text(text) => (TYPE_CHAR, text.len(), text.as_ptr().cast()),
        }
    }
}

/// Descriptors that may refer to each other, and so are destroyed together.
pub struct Descriptors {
    api: &'static Api,
    all: Vec<Descriptor>,
}

impl Descriptors {
    pub fn new(api: &'static Api) -> Self {
        Self {
            api,
            all: Vec::new(),
        }
    }

    fn create(&mut self, kind: Constant) -> Result<Descriptor> {
        let mut descriptor = ptr::null_mut();
        // SAFETY: the call writes one descriptor.
        let status = unsafe { (self.api.cudnnBackendCreateDescriptor)(kind, &raw mut descriptor) };
        self.api.check(status)?;
        self.all.push(descriptor);
        Ok(descriptor)
    }

    /// Creates a descriptor, sets its attributes and finalises it.
    pub fn build(
        &mut self,
        kind: Constant,
        attributes: Vec<(Constant, Attribute)>,
    ) -> Result<Descriptor> {
        let (api, descriptor) = (self.api, self.create(kind)?);
        for (name, attribute) in &attributes {
            let (kind, count, elements) = attribute.raw();
            // SAFETY: the address holds that many elements of that type, which cuDNN copies.
            api.check(unsafe {
                (api.cudnnBackendSetAttribute)(descriptor, *name, kind, count as i64, elements)
            })?;
        }
        // SAFETY: the descriptor is live.
        api.check(unsafe { (api.cudnnBackendFinalize)(descriptor) })?;
        Ok(descriptor)
    }

    /// Reads up to `elements.len()` elements of an attribute, and returns how many there are. `T` must
    /// be the type that `kind` names.
    fn read<T>(
        &self,
        of: Descriptor,
        name: Constant,
        kind: Constant,
        elements: &mut [T],
    ) -> Result<usize> {
        let (mut count, room) = (0, elements.len() as i64);
        let elements = elements.as_mut_ptr().cast();
        // SAFETY: the descriptor is live, and the call writes at most `room` elements.
        self.api.check(unsafe {
            (self.api.cudnnBackendGetAttribute)(of, name, kind, room, &raw mut count, elements)
        })?;
        Ok(count as usize)
    }

    pub fn integer_of(&self, of: Descriptor, name: Constant) -> Result<i64> {
        let mut value = [0];
        self.read(of, name, TYPE_INT64, &mut value)?;
        Ok(value[0])
    }

    /// The first few descriptors in an attribute, which are of this kind.
    pub fn descriptors_of(
        &mut self,
        of: Descriptor,
        name: Constant,
        kind: Constant,
    ) -> Result<Vec<Descriptor>> {
        let mut found = (0..4)
            .map(|_| self.create(kind))
            .collect::<Result<Vec<_>>>()?;
        let count = self.read(of, name, TYPE_BACKEND_DESCRIPTOR, &mut found)?;
        found.truncate(count);
        Ok(found)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        for &descriptor in self.all.iter().rev() {
            // SAFETY: the descriptor is live, and is not used again.
            unsafe { (self.api.cudnnBackendDestroyDescriptor)(descriptor) };
        }
    }
}
