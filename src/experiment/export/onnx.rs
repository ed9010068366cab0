//! The messages of an ONNX file that an export needs, and a builder for its graph. The tags are those of `onnx.proto`.

use prost::Message;

const IR_VERSION: i64 = 8;
/// The first with `LayerNormalization`.
const OPSET: i64 = 17;

#[derive(Clone, Copy)]
pub(super) enum Element {
    Float = 1,
    Int32 = 6,
    Int64 = 7,
}

#[derive(Message)]
struct Model {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(string, tag = "2")]
    producer_name: String,
    #[prost(string, tag = "3")]
    producer_version: String,
    #[prost(message, required, tag = "7")]
    graph: Graph,
    #[prost(message, required, tag = "8")]
    opset_import: OperatorSet,
}

#[derive(Message)]
struct OperatorSet {
    #[prost(int64, tag = "2")]
    version: i64,
}

#[derive(Message)]
pub(super) struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "5")]
    constants: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    outputs: Vec<ValueInfo>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    outputs: Vec<String>,
    #[prost(string, tag = "4")]
    operator: String,
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(float, optional, tag = "2")]
    float_value: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    int_value: Option<i64>,
    #[prost(string, optional, tag = "4")]
    text_value: Option<String>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    ints: Vec<i64>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

#[derive(Message)]
struct Tensor {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    element: i32,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes, tag = "9")]
    bytes: Vec<u8>,
}

#[derive(Message)]
struct ValueInfo {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    kind: Type,
}

#[derive(Message)]
struct Type {
    #[prost(message, required, tag = "1")]
    tensor: TensorType,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = "1")]
    element: i32,
    #[prost(message, required, tag = "2")]
    shape: Shape,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    axes: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(int64, optional, tag = "1")]
    size: Option<i64>,
    #[prost(string, optional, tag = "2")]
    name: Option<String>,
}

impl Attribute {
    pub fn float(name: &str, value: f32) -> Self {
        Self { name: name.into(), float_value: Some(value), kind: 1, ..Self::default() }
    }

    pub fn int(name: &str, value: i64) -> Self {
        Self { name: name.into(), int_value: Some(value), kind: 2, ..Self::default() }
    }

    pub fn text(name: &str, value: &str) -> Self {
        Self { name: name.into(), text_value: Some(value.into()), kind: 3, ..Self::default() }
    }

    pub fn ints(name: &str, values: &[i64]) -> Self {
        Self { name: name.into(), ints: values.into(), kind: 7, ..Self::default() }
    }
}

/// `shape` lists sizes, and names for the axes that vary, as in `steps batch 128`.
fn value_info(name: &str, element: Element, shape: &str) -> ValueInfo {
    let axis = |axis: &str| match axis.parse() {
        Ok(size) => Dimension { size: Some(size), name: None },
        Err(_) => Dimension { size: None, name: Some(axis.into()) },
    };
    let shape = Shape { axes: shape.split(' ').map(axis).collect() };
    ValueInfo { name: name.into(), kind: Type { tensor: TensorType { element: element as i32, shape } } }
}

/// Each method returns the name of the value that it adds.
impl Graph {
    pub fn input(&mut self, name: &str, element: Element, shape: &str) -> String {
        self.inputs.push(value_info(name, element, shape));
        name.into()
    }

    pub fn output(&mut self, name: &str, value: &str, shape: &str) {
        let operator = "Identity".into();
        self.nodes.push(Node { inputs: vec![value.into()], outputs: vec![name.into()], operator, attributes: vec![] });
        self.outputs.push(value_info(name, Element::Float, shape));
    }

    pub fn floats(&mut self, name: &str, shape: &[usize], values: &[f32]) -> String {
        self.constant(name.into(), shape, Element::Float, bytemuck::cast_slice(values))
    }

    pub fn ints(&mut self, values: &[i64]) -> String {
        let name = format!("ints_{}", self.constants.len());
        self.constant(name, &[values.len()], Element::Int64, bytemuck::cast_slice(values))
    }

    pub fn apply(&mut self, operator: &str, inputs: &[&str], attributes: impl Into<Vec<Attribute>>) -> String {
        self.apply_for(1, operator, inputs, attributes).remove(0)
    }

    /// For an operator with so many `outputs`. An empty name leaves an input out.
    pub fn apply_for(
        &mut self,
        outputs: usize,
        operator: &str,
        inputs: &[&str],
        attributes: impl Into<Vec<Attribute>>,
    ) -> Vec<String> {
        let outputs = Vec::from_iter((0..outputs).map(|output| format!("{operator}_{}_{output}", self.nodes.len())));
        let (inputs, attributes) = (inputs.iter().map(|&input| input.into()).collect(), attributes.into());
        self.nodes.push(Node { inputs, outputs: outputs.clone(), operator: operator.into(), attributes });
        outputs
    }

    /// An operator whose second input is a list of axes or sizes.
    pub fn along(&mut self, operator: &str, x: &str, list: &[i64]) -> String {
        let list = self.ints(list);
        self.apply(
            operator,
            &[x, &list],
            (operator == "ReduceSum").then(|| Attribute::int("keepdims", 0)).into_iter().collect::<Vec<_>>(),
        )
    }

    pub fn into_file(self) -> Vec<u8> {
        let model = Model {
            ir_version: IR_VERSION,
            producer_name: "refrain".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Self { name: "refrain".into(), ..self },
            opset_import: OperatorSet { version: OPSET },
        };
        model.encode_to_vec()
    }

    fn constant(&mut self, name: String, shape: &[usize], element: Element, bytes: &[u8]) -> String {
        let shape = shape.iter().map(|&size| size as i64).collect();
        self.constants.push(Tensor { shape, element: element as i32, name: name.clone(), bytes: bytes.into() });
        name
    }
}
