team:
  type: choice
  instructions: Which team should take this ticket?
  criteria:
    billing: Charges, invoices and refunds
    shipping: Late, lost or damaged parcels
    technical: Bugs and trouble signing in
urgent:
  type: noul
  instructions: Does the customer need an answer within a day?
mood:
  type: score
  instructions: How upset is the customer?
  criteria: [Calm, Annoyed, Furious]
