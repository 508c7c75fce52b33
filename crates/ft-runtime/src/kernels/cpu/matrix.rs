//! Borrowed, strided matrix views. Kernels reach memory only through these, so they can split one buffer
//! among threads without `unsafe`.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range, slice};

use half::bf16;

use super::{Element, Float, lanes::prefetch};

/// A shared view of a matrix that is stored by rows or, if `transposed`, by columns.
///
/// Invariant: for `'a`, each of its elements is initialised, aligned and written by no one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    start: *const u8,
    float: Float,
    rows: usize,
    columns: usize,
    /// The number of elements from one stored row to the next, or from one column to the next if
    /// transposed.
    stride: usize,
    transposed: bool,
    borrow: PhantomData<&'a [bf16]>,
}

// SAFETY: a `Matrix` is a shared borrow of plain numbers.
unsafe impl Send for Matrix<'_> {}
// SAFETY: a `Matrix` is a shared borrow of plain numbers.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    /// Views a slice as a contiguous row-major matrix with this many columns.
    pub fn new<T: Element>(data: &'a [T], columns: usize) -> Self {
        Self::dense::<T>(data.as_ptr().cast(), data.len(), columns)
    }

    fn dense<T: Element>(start: *const u8, length: usize, columns: usize) -> Self {
        let rows = length.checked_div(columns).unwrap_or(0);
        assert_eq!(rows * columns, length);
        let (float, stride) = (T::FLOAT, columns);
        Self {
            start,
            float,
            rows,
            columns,
            stride,
            transposed: false,
            borrow: PhantomData,
        }
    }

    pub fn float(self) -> Float {
        self.float
    }

    pub fn rows(self) -> usize {
        self.rows
    }

    pub fn columns(self) -> usize {
        self.columns
    }

    pub fn is_transposed(self) -> bool {
        self.transposed
    }

    pub(super) fn stride(self) -> usize {
        self.stride
    }

    pub(super) fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The transposed view. No data moves.
    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            transposed: !self.transposed,
            ..self
        }
    }

    /// The matrix as one row, if it is a single column whose elements are adjacent.
    pub(super) fn column_as_row(self) -> Option<Self> {
        (self.columns == 1 && self.stride == 1).then_some(Self {
            rows: 1,
            columns: self.rows,
            stride: self.rows,
            transposed: false,
            ..self
        })
    }

    /// The matrix or its transpose, whichever is stored by rows.
    pub fn as_stored(self) -> Self {
        if self.transposed { self.t() } else { self }
    }

    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        let step = if self.transposed { 1 } else { self.stride };
        let start = self
            .start
            .wrapping_add(range.start * step * self.float.bytes());
        Self {
            start,
            rows: range.len(),
            ..self
        }
    }

    pub fn slice_columns(self, range: Range<usize>) -> Self {
        self.t().slice_rows(range).t()
    }

    /// Prefetches the whole matrix, which should be small enough to stay in cache.
    pub(super) fn prefetch(self) {
        let (stored, bytes) = (self.as_stored(), self.float.bytes());
        for row in 0..stored.rows {
            let start = stored.start.wrapping_add(row * stored.stride * bytes);
            (0..stored.columns * bytes)
                .step_by(64)
                .for_each(|byte| prefetch(start.wrapping_add(byte)));
        }
    }

    /// Prefetches a row, if the matrix has it.
    pub(super) fn prefetch_row(self, row: usize) {
        if row < self.rows {
            self.slice_rows(row..row + 1).prefetch();
        }
    }

    #[inline(always)]
    fn row_start<T: Element>(self, row: usize) -> *const T {
        assert!(T::FLOAT == self.float && !self.transposed && row < self.rows);
        self.start.cast::<T>().wrapping_add(row * self.stride)
    }

    #[inline(always)]
    pub fn row<T: Element>(self, row: usize) -> &'a [T] {
        // SAFETY: `row_start` checked that these are elements of the matrix, and of type `T`.
        unsafe { slice::from_raw_parts(self.row_start(row), self.columns) }
    }
}

/// An exclusive view of a matrix.
///
/// Invariant: for `'a`, no one else reads or writes its elements.
#[derive(Debug)]
pub struct MatrixMut<'a>(Matrix<'a>, PhantomData<&'a mut [bf16]>);

impl<'a> MatrixMut<'a> {
    /// Views a slice as a contiguous row-major matrix with this many columns.
    pub fn new<T: Element>(data: &'a mut [T], columns: usize) -> Self {
        Self(
            Matrix::dense::<T>(data.as_mut_ptr().cast(), data.len(), columns),
            PhantomData,
        )
    }

    pub fn view(&self) -> Matrix<'_> {
        self.0
    }

    pub fn reborrow(&mut self) -> MatrixMut<'_> {
        MatrixMut(self.0, PhantomData)
    }

    pub fn float(&self) -> Float {
        self.0.float
    }

    pub fn rows(&self) -> usize {
        self.0.rows
    }

    pub fn columns(&self) -> usize {
        self.0.columns
    }

    pub(super) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    pub fn t(self) -> Self {
        Self(self.0.t(), PhantomData)
    }

    pub fn slice_rows(&mut self, range: Range<usize>) -> MatrixMut<'_> {
        MatrixMut(self.0.slice_rows(range), PhantomData)
    }

    pub fn slice_columns(&mut self, range: Range<usize>) -> MatrixMut<'_> {
        MatrixMut(self.0.slice_columns(range), PhantomData)
    }

    /// Removes the first rows from this view and gives a view of them.
    pub fn take_rows(&mut self, count: usize) -> Self {
        let first = self.0.slice_rows(0..count);
        self.0 = self.0.slice_rows(count..self.0.rows);
        Self(first, PhantomData)
    }

    /// Removes the first columns from this view and gives a view of them.
    pub fn take_columns(&mut self, count: usize) -> Self {
        let first = self.0.slice_columns(0..count);
        self.0 = self.0.slice_columns(count..self.0.columns);
        Self(first, PhantomData)
    }

    /// The first `N` rows. Those past the last are empty.
    #[inline(always)]
    pub fn rows_mut<T: Element, const N: usize>(&mut self) -> [&mut [T]; N] {
        std::array::from_fn(|row| match row < self.0.rows {
            // SAFETY: as for `row`, and distinct rows do not overlap.
            true => unsafe {
                slice::from_raw_parts_mut(self.0.row_start::<T>(row).cast_mut(), self.0.columns)
            },
            false => &mut [],
        })
    }

    #[inline(always)]
    pub fn row<T: Element>(&mut self, row: usize) -> &mut [T] {
        // SAFETY: `row_start` checked that these are elements of the matrix, and of type `T`.
        // The pointer came from a mutable slice, and `self` stays borrowed.
        unsafe { slice::from_raw_parts_mut(self.0.row_start::<T>(row).cast_mut(), self.0.columns) }
    }
}
