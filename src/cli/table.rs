//! Tables for the terminal.

use console::{Alignment, measure_text_width, pad_str};

use crate::report::{ClassScore, escape_controls};

/// The widest cell. A longer one is cut short.
const WIDEST_CELL: usize = 40;
/// The width that a table takes before its further columns move to another block below.
const WIDEST_LINE: usize = 100;

/// Lays out rows of cells. The first column is aligned left and repeated in each block, and the
/// others are aligned right.
pub(super) fn table(rows: &[Vec<String>]) -> String {
    let clean = |cell: &String| escape_controls(cell).replace(['\n', '\t'], " ");
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(clean))));
    let cell = |row: usize, column: usize| rows[row].get(column).map_or("", String::as_str);
    let width = |column| {
        let widths = (0..rows.len()).map(|row| measure_text_width(cell(row, column)));
        widths.max().unwrap_or(0).min(WIDEST_CELL)
    };
    let widths = Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width));
    let (mut blocks, mut used): (Vec<Vec<usize>>, _) = (Vec::new(), 0);
    for (column, width) in widths.iter().enumerate().skip(1) {
        used += width + 2;
        match blocks.last_mut() {
            Some(block) if widths[0] + used <= WIDEST_LINE => block.push(column),
            _ => {
                blocks.push(vec![0, column]);
                used = width + 2;
            }
        }
    }
    let line = |row, block: &[usize]| {
        let cells = block.iter().map(|&column| {
            let (text, width) = (cell(row, column), widths[column]);
            let alignment = [Alignment::Left, Alignment::Right][usize::from(column > 0)];
            let ellipsis = (measure_text_width(text) > width).then_some("…");
            pad_str(text, width, alignment, ellipsis)
        });
        Vec::from_iter(cells).join("  ").trim_end().to_owned() + "\n"
    };
    let block = |block: &Vec<usize>| String::from_iter((0..rows.len()).map(|row| line(row, block)));
    Vec::from_iter(blocks.iter().map(block)).join("\n")
}

/// The scores of each class, and then the confusion matrix if they have one.
pub(super) fn classes(classes: &[ClassScore]) -> String {
    let heading = ["Class", "Precision", "Recall", "F1", "Support"];
    let mut scores = vec![Vec::from(heading.map(String::from))];
    let columns = classes.first().map_or(0, |class| class.generated.len());
    let has_other = columns > classes.len();
    let verb = if has_other { "generated" } else { "predicted" };
    let mut counts = vec![vec![format!("Expected \\ {verb}")]];
    // Long names would make the matrix wide, so its columns then carry the numbers of its rows.
    let names = Vec::from_iter(classes.iter().map(|class| class.answer.as_str()));
    let is_numbered = names.join("  ").len() > WIDEST_LINE / 2;
    for (number, class) in (1..).zip(classes) {
        let shares = [class.precision, class.recall, class.f1];
        let mut row = vec![class.answer.clone()];
        row.extend(shares.map(|share| format!("{:.1}%", 100.0 * share)));
        row.push(class.support.to_string());
        scores.push(row);

        let [name, heading] = match is_numbered {
            true => [format!("{number:>2} {}", class.answer), number.to_string()],
            false => [class.answer.clone(), class.answer.clone()],
        };
        counts[0].push(heading);
        let generated = class.generated.iter().map(ToString::to_string);
        counts.push([name].into_iter().chain(generated).collect());
    }
    counts[0].extend(has_other.then(|| "(other)".into()));
    match columns {
        0 => table(&scores),
        _ => format!("{}\n{}", table(&scores), table(&counts)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_line_up_whatever_they_hold() {
        let rows = [["a\nb", "猫"], ["\u{1b}", "123"]].map(|row| row.map(String::from).into());
        assert_eq!(table(&rows), "a b      猫\n\\u{1b}  123\n");
    }

    #[test]
    fn a_wide_table_goes_on_below() {
        let row =
            ["name", "x", "y", "z"].map(|text| text.repeat(if text == "name" { 1 } else { 50 }));
        let [x, y, z] = ["x", "y", "z"].map(|text| text.repeat(39) + "…");
        assert_eq!(
            table(&[row.into()]),
            format!("name  {x}  {y}\n\nname  {z}\n")
        );
    }
}
