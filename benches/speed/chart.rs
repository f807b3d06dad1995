//! The headline tables as one picture: a bar for each median, on a logarithmic scale.

use crate::measure::Table;

const LABELS: f64 = 270.0;
const DECADE: f64 = 72.0;
const ROW: f64 = 19.0;
const TICKS: [&str; 6] = ["1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"];

pub fn draw(tables: &[Table]) -> String {
    let x = |ms: f64| LABELS + DECADE * ms.max(1.0).log10();
    let (mut bars, mut y) = (String::new(), 18.0);
    for table in tables.iter().filter(|table| table.is_charted) {
        y += ROW * 1.6;
        bars += &format!("<text x='10' y='{y:.0}' font-weight='bold'>{}</text>\n", table.title);
        for (name, samples) in &table.rows {
            y += ROW;
            let (ms, name) = (samples.median(), name.replace('`', ""));
            let colour = if name.starts_with("gpudibs") { "#1a73c8" } else { "#a9b0b8" };
            let figure = if ms < 1000.0 { format!("{ms:.0} ms") } else { format!("{:.1} s", ms / 1000.0) };
            bars += &format!(
                "<text x='{:.0}' y='{y:.0}' text-anchor='end'>{name}</text>\
                 <rect x='{LABELS}' y='{:.0}' width='{:.0}' height='13' fill='{colour}'/>\
                 <text x='{:.0}' y='{y:.0}'>{figure}</text>\n",
                LABELS - 8.0,
                y - 11.0,
                x(ms) - LABELS,
                x(ms) + 5.0,
            );
        }
    }
    let tick = |(power, label): (i32, &str)| {
        let x = x(10f64.powi(power));
        format!(
            "<path d='M{x:.0} 28V{:.0}' stroke='#e4e7ea'/><text x='{x:.0}' y='20' text-anchor='middle' fill='#666'>{label}</text>\n",
            y + 6.0
        )
    };
    let (ticks, height) = ((0..).zip(TICKS).map(tick).collect::<String>(), y + ROW);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{height:.0}' font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{ticks}{bars}</svg>\n"
    )
}
