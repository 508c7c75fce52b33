//! Elementwise arithmetic with operators, so that a loss reads like its formula.

use std::{
    cell::RefCell,
    ops::{Add, Div, Mul, Neg, Sub},
};

use candle_core::DType;

use ft_graph::{Builder, Shape, Unary, Value};

/// The graph that [`Expr`]s append to.
pub struct Formula(RefCell<Builder>);

/// An f32 value of the graph. Operators broadcast as NumPy's do.
#[derive(Clone, Copy)]
pub struct Expr<'f> {
    formula: &'f Formula,
    pub value: Value,
}

impl Formula {
    /// Runs `body`, whose expressions are appended to `g`.
    pub fn on<T>(g: &mut Builder, body: impl FnOnce(&Self) -> T) -> T {
        let formula = Self(RefCell::new(std::mem::take(g)));
        let result = body(&formula);
        *g = formula.0.into_inner();
        result
    }

    pub fn of(&self, value: Value) -> Expr<'_> {
        Expr {
            formula: self,
            value,
        }
    }

    /// Calls a function that takes the builder itself.
    pub fn build<T>(&self, append: impl FnOnce(&mut Builder) -> T) -> T {
        append(&mut self.0.borrow_mut())
    }

    /// Declares an f32 feed with a number for each row.
    pub fn feed(&self, name: &str, rows: usize) -> Expr<'_> {
        self.of(self.build(|g| g.feed(name, Shape::new(DType::F32, [rows]))))
    }
}

impl Expr<'_> {
    fn map(self, append: impl FnOnce(&mut Builder, Value) -> Value) -> Self {
        (self.formula).of(self.formula.build(|g| append(g, self.value)))
    }

    pub fn exp(self) -> Self {
        self.map(|g, x| g.unary(Unary::Exp, x))
    }

    pub fn log(self) -> Self {
        self.map(|g, x| g.unary(Unary::Log, x))
    }

    pub fn abs(self) -> Self {
        self.map(|g, x| g.unary(Unary::Abs, x))
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub fn relu(self) -> Self {
        (self + self.abs()) * 0.5
    }

    /// `log(1 / (1 + exp(-x)))`, in a form that cannot overflow.
    pub fn log_sigmoid(self) -> Self {
        let size = self.abs();
        (self - size) * 0.5 - ((-size).exp() + 1.0).log()
    }

    pub fn sigmoid(self) -> Self {
        self.log_sigmoid().exp()
    }

    pub fn at_most(self, limit: f64) -> Self {
        self.map(|g, x| {
            let bound = g.constant(x, limit);
            let is_above = g.less(bound, x);
            g.masked_fill(x, is_above, limit)
        })
    }

    pub fn at_least(self, limit: f64) -> Self {
        -(-self).at_most(-limit)
    }

    pub fn clamp(self, low: f64, high: f64) -> Self {
        self.at_least(low).at_most(high)
    }

    pub fn min(self, other: Self) -> Self {
        (self - other).select(other, self)
    }

    /// 1 where this value is positive, and 0 where it is not. It has no gradient.
    pub fn is_positive(self) -> Self {
        self.map(|g, x| {
            let zero = g.constant(x, 0.0);
            let is_positive = g.less(zero, x);
            g.to_f32(is_positive)
        })
    }

    /// `where_set` where this value is positive, and `elsewhere` where it is not.
    pub fn select(self, where_set: Self, elsewhere: Self) -> Self {
        self.map(|g, x| {
            let zero = g.constant(x, 0.0);
            let is_set = g.less(zero, x);
            g.select(is_set, where_set.value, elsewhere.value)
        })
    }

    /// The same value, through which no gradient flows.
    pub fn detach(self) -> Self {
        self.map(Builder::detach)
    }

    /// The sum of all elements, as a scalar.
    pub fn sum(self) -> Self {
        self.map(Builder::sum_all)
    }
}

/// Implements an operator for two expressions, and for an expression and a number.
macro_rules! operator {
    ($name:ident, $method:ident, |$g:ident, $x:ident, $number:ident| $with_number:expr) => {
        impl $name for Expr<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.map(|g, x| g.$method(x, other.value))
            }
        }

        impl $name<f64> for Expr<'_> {
            type Output = Self;

            fn $method(self, $number: f64) -> Self {
                self.map(|$g, $x| $with_number)
            }
        }
    };
}

operator!(Add, add, |g, x, number| g.shift(x, number));
operator!(Sub, sub, |g, x, number| g.shift(x, -number));
operator!(Mul, mul, |g, x, number| g.scale(x, number));
operator!(Div, div, |g, x, number| g.scale(x, number.recip()));

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(|g, x| g.scale(x, -1.0))
    }
}

impl<'f> Mul<Expr<'f>> for f64 {
    type Output = Expr<'f>;

    fn mul(self, x: Expr<'f>) -> Expr<'f> {
        x * self
    }
}

impl<'f> Sub<Expr<'f>> for f64 {
    type Output = Expr<'f>;

    fn sub(self, x: Expr<'f>) -> Expr<'f> {
        x.map(|g, x| {
            let number = g.constant(x, self);
            g.sub(number, x)
        })
    }
}
