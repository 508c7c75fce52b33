//! What a run tells its user: metrics, TensorBoard events and a page on disk, and progress and logs
//! on standard error.

mod classes;
mod collectives;
mod completion_log;
mod groups;
mod history;
mod logger;
mod measures;
mod memory;
mod metrics;
mod page;
mod progress;
mod record;
mod rollouts;
mod sample;
mod secrets;
mod stall;
mod stop_share;
mod tensorboard;
mod terminal;
mod times;

pub use classes::{ClassScore, ConfusionMatrix};
pub use collectives::{CollectiveWait, SlowLinkCheck};
pub use completion_log::CompletionLog;
pub use groups::{RecordedCompletion, RecordedGroup};
pub use history::History;
pub use logger::{limit_thread, log_to_stderr};
pub use measures::{MEASURES, Measure};
pub use memory::peak_memory;
pub(crate) use metrics::is_nan;
pub use metrics::{EvalRow, Metrics, MetricsLine, TrainRow};
pub use page::{PAGE, ReportedRun, write_page, write_report};
pub use progress::{ProgressDisplay, counter, describe_devices};
pub use record::{AnswerScores, ClassResults, Comparison, RecordedSetting, RunRecord, SplitCounts};
pub use rollouts::{SampledBatch, SampledCompletion};
pub use sample::{Sample, Thumbnail};
pub use stall::StallCheck;
pub use stop_share::StopShare;
pub use tensorboard::TensorBoard;
pub use terminal::{escape_controls, escape_controls_in_json};
pub use times::{RunPhase, Times, Utilisation};
