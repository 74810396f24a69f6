//! Replays a synthetic month of five competing accounts, prints each one's share and use, and plots them in
//! `docs/fair-share.svg`.
//!
//! ```text
//! cargo bench -p banyan-sched --bench month
//! ```

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/scheduling/account_edits.rs"]
mod account_edits;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/scheduling/cluster.rs"]
mod cluster;
#[path = "../tests/scheduling/replay.rs"]
mod replay;

use banyan_sched::PriorityRules;

use self::replay::{COMPETITORS, DAYS, PerAccount, percentages, replay};

const PLOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/fair-share.svg");
const SEED: u64 = 1;

/// The plot's measures, in pixels. It has one panel for each account.
const LEFT: f64 = 50.0;
const TOP: f64 = 34.0;
const DAY_WIDTH: f64 = 22.0;
const PANEL_HEIGHT: f64 = 120.0;
/// The height of one percentage point.
const POINT_HEIGHT: f64 = 1.05;
const RIGHT: f64 = LEFT + DAY_WIDTH * DAYS as f64;

const BAR_STYLE: &str = r##"fill="#a6c8e6""##;
const MEAN_STYLE: &str = r##"fill="none" stroke="#14507d" stroke-width="2""##;
const SHARE_STYLE: &str = r##"stroke="#c2410c" stroke-width="1.5" stroke-dasharray="6 4""##;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

fn level(from: f64, to: f64, y: f64, style: &str) -> String {
    format!(r#"<line x1="{from:.1}" y1="{y:.1}" x2="{to:.1}" y2="{y:.1}" {style}/>"#)
}

fn bar(x: f64, bottom: f64, height: f64) -> String {
    let (y, width) = (bottom - height, DAY_WIDTH - 2.0);
    format!(r#"<rect x="{x:.1}" y="{y:.1}" width="{width}" height="{height:.1}" {BAR_STYLE}/>"#)
}

/// The elements of one account's panel.
fn panel(index: usize, days: &[PerAccount]) -> Vec<String> {
    let (account, bottom) = (&COMPETITORS[index], TOP + PANEL_HEIGHT * (index + 1) as f64);
    let (x_of, y_of) = (
        |day: usize| LEFT + DAY_WIDTH * day as f64,
        |percent: f64| bottom - POINT_HEIGHT * percent,
    );
    let mut title = format!(
        "{}: {} users with {} waiting each; share {}%, use {:.1}%",
        account.name,
        account.users,
        banyan_sched::count(account.backlog as u64, "job"),
        account.shares,
        percentages(days)[index]
    );
    if !account.away.is_empty() {
        title += &format!(
            "; away on days {} to {}",
            account.away.start + 1,
            account.away.end
        );
    }
    let mut elements = vec![text(LEFT, bottom - PANEL_HEIGHT + 24.0, "start", &title)];
    for percent in [0.0, 40.0, 80.0] {
        elements.push(level(LEFT, RIGHT, y_of(percent), r##"stroke="#d4d4d4""##));
        elements.push(text(
            LEFT - 6.0,
            y_of(percent) + 4.0,
            "end",
            &format!("{percent}%"),
        ));
    }
    let mut so_far = Vec::new();
    for day in 0..days.len() {
        elements.push(bar(
            x_of(day) + 1.0,
            bottom,
            POINT_HEIGHT * percentages(&days[day..=day])[index],
        ));
        so_far.push(format!(
            "{:.1},{:.1}",
            x_of(day) + DAY_WIDTH / 2.0,
            y_of(percentages(&days[..=day])[index])
        ));
    }
    elements.push(format!(
        r#"<polyline points="{}" {MEAN_STYLE}/>"#,
        so_far.join(" ")
    ));
    elements.push(level(LEFT, RIGHT, y_of(account.shares.into()), SHARE_STYLE));
    elements
}

fn plot(days: &[PerAccount]) -> String {
    let bottom = TOP + PANEL_HEIGHT * COMPETITORS.len() as f64;
    let (width, height) = (RIGHT + 20.0, bottom + 30.0);
    let mut elements = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">"#
        ),
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        bar(LEFT, 24.0, 12.0),
        text(LEFT + 28.0, 23.0, "start", "use on the day"),
        level(LEFT + 170.0, LEFT + 198.0, 18.0, MEAN_STYLE),
        text(LEFT + 206.0, 23.0, "start", "use since the first day"),
        level(LEFT + 390.0, LEFT + 418.0, 18.0, SHARE_STYLE),
        text(LEFT + 426.0, 23.0, "start", "share"),
    ];
    elements.extend((0..COMPETITORS.len()).flat_map(|index| panel(index, days)));
    for day in [1].into_iter().chain((5..=DAYS).step_by(5)) {
        let x = LEFT + DAY_WIDTH * (day as f64 - 0.5);
        elements.push(text(x, bottom + 18.0, "middle", &format!("day {day}")));
    }
    elements.join("\n") + "\n</svg>\n"
}

fn main() -> std::io::Result<()> {
    let days = replay(PriorityRules::default(), SEED);
    let by_age = PriorityRules {
        fair_share: 0,
        ..PriorityRules::default()
    };
    let (with, without) = (percentages(&days), percentages(&replay(by_age, SEED)));
    println!(
        "| account | users | share | use | use without fair share |\n| --- | --- | --- | --- | --- |"
    );
    for (index, account) in COMPETITORS.iter().enumerate() {
        let (name, users, shares) = (account.name, account.users, account.shares);
        println!(
            "| {name} | {users} | {shares}% | {:.1}% | {:.1}% |",
            with[index], without[index]
        );
    }
    let busy = days.iter().flatten().sum::<f64>() / DAYS as f64;
    println!("{:.1}% of the cores were busy", 100.0 * busy);
    std::fs::write(PLOT, plot(&days))
}
