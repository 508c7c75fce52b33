//! Lets the ranks of a job prepare their data together.

use anyhow::Result;

use ft_data::{Answer, Call, Ranks};
use ft_runtime::comm::World;

pub struct DataRanks<'a>(pub &'a World);

impl DataRanks<'_> {
    /// The ranks, unless this one is alone.
    pub fn if_several(&self) -> Option<&dyn Ranks> {
        (self.0.size() > 1).then_some(self)
    }
}

impl Ranks for DataRanks<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, own: String) -> Result<Vec<String>> {
        self.0.all_gather_object(own)
    }

    fn serve(&self, answer: Answer) -> Result<Call> {
        let service = self.0.serve(answer)?;
        Ok(Box::new(move |requests| service.call(requests)))
    }
}
